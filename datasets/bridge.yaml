# BridgeData V2 as RLDS (`bridge_dataset`): a WidowX arm under end-effector control.
# Its features.json describes the action and the state wrongly. Cameras that a scene lacks are black.
format: rlds
robot: widowx
fps: 5
task: [steps/language_instruction]
cameras:
  - {name: image_0, source: steps/observation/image_0}
  - {name: image_1, source: steps/observation/image_1}
  - {name: image_2, source: steps/observation/image_2}
  - {name: image_3, source: steps/observation/image_3, view: wrist}
state:
  - {name: position, meaning: position, size: 3, unit: m, source: steps/observation/state}
  - {name: rotation, meaning: rotation, size: 3, unit: rad, rotation: euler_xyz, source: steps/observation/state, start: 3}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 1, closed: 0, source: steps/observation/state, start: 6}
action:
  - {name: position, meaning: position_delta, size: 3, unit: m, source: steps/action}
  - {name: rotation, meaning: rotation_delta, size: 3, unit: rad, rotation: euler_xyz, source: steps/action, start: 3}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 1, closed: 0, source: steps/action, start: 6}
