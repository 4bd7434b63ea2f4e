# PushT, in the simulator and in lerobot/pusht. The action is the point that the pusher is drawn to.
# Positions are in pixels of the 512 by 512 playing field, whatever the size of the picture.
format: lerobot
robot: pusht
fps: 10
cameras:
  - {name: image, source: observation.image}
state:
  - {name: position, meaning: position, size: 2, unit: px, source: observation.state}
action:
  - {name: position, meaning: position, size: 2, unit: px, source: action}
