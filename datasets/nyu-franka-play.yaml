# NYU Franka Play (Open X: `nyu_franka_play_dataset_converted_externally_to_rlds`).
format: rlds
robot: panda
fps: 3
task: [steps/language_instruction]
cameras:
  - {name: image, source: steps/observation/image}
  - {name: image_additional_view, source: steps/observation/image_additional_view}
state:
  - {name: joints, meaning: joint_position, size: 7, unit: rad, source: steps/observation/state}
  - {name: position, meaning: position, size: 3, source: steps/observation/state, start: 7}
  - {name: rotation, meaning: rotation, size: 3, unit: rad, rotation: euler_xyz, source: steps/observation/state, start: 10}
action:
  - {name: position, meaning: position_delta, size: 3, source: steps/action, start: 7}
  - {name: rotation, meaning: rotation_delta, size: 3, rotation: euler_xyz, source: steps/action, start: 10}
  - {name: gripper, meaning: gripper, size: 1, unit: command, open: 1, closed: -1, source: steps/action, start: 13}
assumed:
  action: the gripper command runs from 1 (open) to -1 (closed).
