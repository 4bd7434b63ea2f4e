# NVIDIA's Cosmos3-DROID: LeRobot v3, in the folders success/ and failure/.
format: lerobot
robot: panda
fps: 15
cameras:
  - {name: wrist_image_left, source: observation.image.wrist_image_left, view: wrist}
  - {name: exterior_image_1_left, source: observation.image.exterior_image_1_left}
  - {name: exterior_image_2_left, source: observation.image.exterior_image_2_left}
state:
  - {name: joint, meaning: joint_position, size: 7, unit: rad, source: observation.state.joint_positions}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: observation.state.gripper_position}
action:
  - {name: joint, meaning: joint_position, size: 7, unit: rad, source: action.joint_position}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: action.gripper_position}
