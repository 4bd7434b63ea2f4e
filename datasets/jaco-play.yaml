# USC Jaco Play (Open X: `jaco_play`). It commands no rotation, and the gripper's command is a change.
format: rlds
robot: jaco2
fps: 10
task: [steps/observation/natural_language_instruction]
cameras:
  - {name: image, source: steps/observation/image}
  - {name: image_wrist, source: steps/observation/image_wrist, view: wrist}
state:
  - {name: joints, meaning: joint_position, size: 8, source: steps/observation/joint_pos}
action:
  - {name: position, meaning: position_delta, size: 3, source: steps/action/world_vector}
  - {name: gripper_change, meaning: other, size: 1, unit: command, source: steps/action/gripper_closedness_action}
