# Berkeley Fanuc Manipulation (Open X: `berkeley_fanuc_manipulation`).
# No gripper command is stored, so the next frame's gripper state stands for it.
format: rlds
robot: fanuc_mate
fps: 10
task: [steps/language_instruction]
pictures: {colour: bgr}
cameras:
  - {name: image, source: steps/observation/image}
  - {name: wrist_image, source: steps/observation/wrist_image, view: wrist}
state:
  - {name: joints, meaning: joint_position, size: 6, unit: rad, source: steps/observation/state}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: steps/observation/state, start: 6}
action:
  - {name: position, meaning: position_delta, size: 3, source: steps/action}
  - {name: rotation, meaning: rotation_delta, size: 3, rotation: euler_xyz, source: steps/action, start: 3}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: steps/observation/state, start: 6, shift: 1}
assumed:
  pictures.colour: red and blue are swapped, as in Open X's copy. For a mended one, add --set pictures.colour=rgb.
