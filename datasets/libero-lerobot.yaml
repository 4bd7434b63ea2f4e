# LeRobot's ports of LIBERO (`lerobot/libero`, `HuggingFaceVLA/libero`), and the policies trained on them.
# Their metadata says 10 Hz, but each row is one step of the simulator.
format: lerobot
robot: panda
fps: 20
cameras:
  - {name: agentview, source: observation.images.image, orientation: mirrored}
  - {name: eye_in_hand, source: observation.images.image2, view: wrist, orientation: mirrored}
state:
  - {name: position, meaning: position, size: 3, unit: m, source: observation.state}
  - {name: rotation, meaning: rotation, size: 3, unit: rad, rotation: axis_angle, source: observation.state, start: 3}
  - {name: fingers, meaning: other, size: 2, unit: m, source: observation.state, start: 6}
action:
  - {name: position, meaning: position_delta, size: 3, unit: 0.05 m, source: action}
  - {name: rotation, meaning: rotation_delta, size: 3, unit: 0.5 rad, rotation: axis_angle, source: action, start: 3}
  - {name: gripper, meaning: gripper, size: 1, unit: command, open: -1, closed: 1, source: action, start: 6}
