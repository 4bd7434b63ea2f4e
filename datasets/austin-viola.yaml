# Austin VIOLA (Open X: `viola`).
format: rlds
robot: panda
fps: 20
task: [steps/observation/natural_language_instruction]
cameras:
  - {name: agentview_rgb, source: steps/observation/agentview_rgb}
  - {name: eye_in_hand_rgb, source: steps/observation/eye_in_hand_rgb, view: wrist}
state:
  - {name: joints, meaning: joint_position, size: 7, unit: rad, source: steps/observation/joint_states}
  - {name: gripper, meaning: gripper, size: 1, unit: m, open: 0.08, closed: 0, source: steps/observation/gripper_states}
action:
  - {name: position, meaning: position_delta, size: 3, source: steps/action/world_vector}
  - {name: rotation, meaning: rotation_delta, size: 3, rotation: axis_angle, source: steps/action/rotation_delta}
  - {name: gripper, meaning: gripper, size: 1, unit: command, open: -1, closed: 1, source: steps/action/gripper_closedness_action}
assumed:
  action: the rotation is an axis times an angle, and the gripper command runs from -1 (open) to 1 (closed).
  state: the gripper opens to 0.08 m, as a Panda's does.
