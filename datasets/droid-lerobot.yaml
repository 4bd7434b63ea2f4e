# LeRobot's port of DROID (`lerobot/droid_1.0.1`).
format: lerobot
robot: panda
fps: 15
task: [task, language_instruction_2, language_instruction_3]
success: {source: is_episode_successful}
cameras:
  - {name: wrist_image_left, source: observation.images.wrist_left, view: wrist}
  - {name: exterior_image_1_left, source: observation.images.exterior_1_left}
  - {name: exterior_image_2_left, source: observation.images.exterior_2_left}
state:
  - {name: joint, meaning: joint_position, size: 7, unit: rad, source: observation.state}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: observation.state, start: 7}
action:
  - {name: joint, meaning: joint_position, size: 7, unit: rad, source: action}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: action, start: 7}
