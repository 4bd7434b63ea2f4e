# Austin Sirius (Open X: `austin_sirius_dataset_converted_externally_to_rlds`).
format: rlds
robot: panda
fps: 20
task: [steps/language_instruction]
cameras:
  - {name: image, source: steps/observation/image}
  - {name: wrist_image, source: steps/observation/wrist_image, view: wrist}
state:
  - {name: joints, meaning: joint_position, size: 7, unit: rad, source: steps/observation/state_joint}
  - {name: gripper, meaning: gripper, size: 1, unit: m, open: 0.077, closed: 0, source: steps/observation/state_gripper}
action:
  - {name: position, meaning: position_delta, size: 3, source: steps/action}
  - {name: rotation, meaning: rotation_delta, size: 3, rotation: axis_angle, source: steps/action, start: 3}
  - {name: gripper, meaning: gripper, size: 1, unit: command, open: -1, closed: 1, source: steps/action, start: 6}
assumed:
  action: the rotation is an axis times an angle, and the gripper command runs from -1 (open) to 1 (closed).
