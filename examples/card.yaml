# This card says what the arrays in the recordings of reach_simulator.py mean.
format: npz
robot: point
fps: 10
cameras: [{name: top, source: top}]
state:
  - {name: point, source: state, size: 2, meaning: position, unit: m}
  - {name: target, source: state, start: 2, size: 2, meaning: other, unit: m}
action:
  - {name: move, source: action, size: 2, meaning: position_delta, unit: m}
