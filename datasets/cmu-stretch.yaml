# CMU Stretch (Open X: `cmu_stretch`). Its description gives no unit, and no gripper sense.
format: rlds
robot: hello_stretch
fps: 10
task: [steps/language_instruction]
cameras:
  - {name: image, source: steps/observation/image}
state:
  - {name: position, meaning: position, size: 3, source: steps/observation/state}
  - {name: gripper, meaning: gripper, size: 1, source: steps/observation/state, start: 3}
action:
  - {name: position, meaning: position_delta, size: 3, source: steps/action}
  - {name: rotation, meaning: rotation_delta, size: 3, rotation: euler_xyz, source: steps/action, start: 3}
  - {name: gripper, meaning: gripper, size: 1, source: steps/action, start: 6}
assumed:
  action: the position and the rotation are changes, and the rotation is in Euler angles.
