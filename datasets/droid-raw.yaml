# DROID's raw release. Its MP4 files claim 60 fps, and hold one frame for each step.
format: droid_raw
robot: panda
fps: 15
cameras:
  - {name: wrist_image_left, source: wrist, view: wrist}
  - {name: exterior_image_1_left, source: ext1}
  - {name: exterior_image_2_left, source: ext2}
state:
  - {name: joint, meaning: joint_position, size: 7, unit: rad, source: observation/robot_state/joint_positions}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: observation/robot_state/gripper_position}
action:
  - {name: joint, meaning: joint_position, size: 7, unit: rad, source: action/joint_position}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: action/gripper_position}
