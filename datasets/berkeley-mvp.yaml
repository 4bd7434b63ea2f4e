# Berkeley MVP (Open X: `berkeley_mvp_converted_externally_to_rlds`).
format: rlds
robot: xarm
fps: 5
task: [steps/language_instruction]
cameras:
  - {name: hand_image, source: steps/observation/hand_image, view: wrist}
state:
  - {name: joints, meaning: joint_position, size: 7, unit: rad, source: steps/observation/joint_pos}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: steps/observation/gripper}
action:
  - {name: joints, meaning: joint_delta, size: 7, source: steps/action}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: steps/action, start: 7}
