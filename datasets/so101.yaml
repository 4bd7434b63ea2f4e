# The SO-101 arm, as LeRobot records it. A data set's own cameras, rate and order of joints replace those
# given here. A copy that you change is taken as it is.
format: lerobot
robot: so101
fps: 30
cameras:
  - {name: front, source: observation.images.front}
  - {name: wrist, source: observation.images.wrist, view: wrist}
# The joints are shoulder_pan, shoulder_lift, elbow_flex, wrist_flex and wrist_roll.
state:
  - {name: joint, meaning: joint_position, size: 5, unit: unknown, source: observation.state}
  - {name: gripper, meaning: gripper, size: 1, unit: percent, open: 100, closed: 0, source: observation.state, start: 5}
action:
  - {name: joint, meaning: joint_position, size: 5, unit: unknown, source: action}
  - {name: gripper, meaning: gripper, size: 1, unit: percent, open: 100, closed: 0, source: action, start: 5}
assumed:
  action.joint.unit: the joints are in degrees or in -100 to 100 of their range, and the files do not say which. They are stored as they are.
  action.gripper.open: the gripper runs from 0, closed, to 100, open, as LeRobot calibrates a real arm.
