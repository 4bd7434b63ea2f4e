# RoboTurk's real Sawyer data (Open X: `roboturk`). It stores no state.
format: rlds
robot: sawyer
fps: 10
task: [steps/observation/natural_language_instruction]
cameras:
  - {name: front_rgb, source: steps/observation/front_rgb}
action:
  - {name: position, meaning: position_delta, size: 3, source: steps/action/world_vector}
  - {name: rotation, meaning: rotation_delta, size: 3, rotation: euler_xyz, source: steps/action/rotation_delta}
  - {name: gripper, meaning: gripper, size: 1, unit: command, open: -1, closed: 1, source: steps/action/gripper_closedness_action}
assumed:
  action: the rotation is in Euler angles, and the gripper command runs from -1 (open) to 1 (closed).
