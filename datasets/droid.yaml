# DROID as RLDS (`droid`, `droid_100`): a Panda under joint position control.
format: rlds
robot: panda
fps: 15
task: [steps/language_instruction, steps/language_instruction_2, steps/language_instruction_3]
success: {source: episode_metadata/file_path, contains: /success/}
cameras:
  - {name: wrist_image_left, source: steps/observation/wrist_image_left, view: wrist}
  - {name: exterior_image_1_left, source: steps/observation/exterior_image_1_left}
  - {name: exterior_image_2_left, source: steps/observation/exterior_image_2_left}
state:
  - {name: joint, meaning: joint_position, size: 7, unit: rad, source: steps/observation/joint_position}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: steps/observation/gripper_position}
# Not `steps/action`: that is a Cartesian pose, whatever its description says.
action:
  - {name: joint, meaning: joint_position, size: 7, unit: rad, source: steps/action_dict/joint_position}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: steps/action_dict/gripper_position}
