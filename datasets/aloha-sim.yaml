# The two simulated ViperX arms of gym-aloha, in the simulator and in lerobot/aloha_sim_*.
format: lerobot
robot: aloha
fps: 50
cameras:
  - {name: top, source: observation.images.top}
state:
  - {name: left_joints, meaning: joint_position, size: 6, unit: rad, source: observation.state}
  - {name: left_gripper, meaning: gripper, size: 1, unit: fraction, open: 1, closed: 0, source: observation.state, start: 6}
  - {name: right_joints, meaning: joint_position, size: 6, unit: rad, source: observation.state, start: 7}
  - {name: right_gripper, meaning: gripper, size: 1, unit: fraction, open: 1, closed: 0, source: observation.state, start: 13}
action:
  - {name: left_joints, meaning: joint_position, size: 6, unit: rad, source: action}
  - {name: left_gripper, meaning: gripper, size: 1, unit: fraction, open: 1, closed: 0, source: action, start: 6}
  - {name: right_joints, meaning: joint_position, size: 6, unit: rad, source: action, start: 7}
  - {name: right_gripper, meaning: gripper, size: 1, unit: fraction, open: 1, closed: 0, source: action, start: 13}
