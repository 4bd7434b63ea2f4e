# Meta-World's Sawyer, in the simulator and in lerobot/metaworld_mt50. The simulator clips actions to -1 to 1.
format: lerobot
robot: sawyer
fps: 80
cameras:
  - {name: image, source: observation.image}
state:
  - {name: position, meaning: position, size: 3, unit: m, source: observation.state}
  # This is the distance between the fingers, so it stays above 0 even when they touch.
  - {name: gripper, meaning: gripper, size: 1, unit: 0.1 m, open: 1, closed: 0, source: observation.state, start: 3}
action:
  - {name: position, meaning: position_delta, size: 3, unit: 0.01 m, source: action}
  - {name: gripper, meaning: gripper, size: 1, unit: command, open: -1, closed: 1, source: action, start: 3}
