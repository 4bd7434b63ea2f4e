# UCSD Kitchen (Open X: `ucsd_kitchen_dataset_converted_externally_to_rlds`).
# Its description gives neither the orientation's form nor any unit.
format: rlds
robot: xarm
fps: 2
task: [steps/language_instruction]
cameras:
  - {name: image, source: steps/observation/image}
state:
  - {name: joints, meaning: joint_position, size: 7, source: steps/observation/state}
action:
  - {name: position, meaning: position, size: 3, source: steps/action}
  - {name: orientation, meaning: other, size: 3, source: steps/action, start: 3}
  - {name: gripper, meaning: gripper, size: 1, source: steps/action, start: 6}
assumed:
  action: the position is a target, not a change.
