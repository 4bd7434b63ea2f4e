# Austin MUTEX (Open X: `utaustin_mutex`).
format: rlds
robot: panda
fps: 20
task: [steps/language_instruction]
pictures: {colour: bgr}
cameras:
  - {name: image, source: steps/observation/image}
  - {name: wrist_image, source: steps/observation/wrist_image, view: wrist}
state:
  - {name: joints, meaning: joint_position, size: 7, unit: rad, source: steps/observation/state}
  - {name: gripper, meaning: gripper, size: 1, source: steps/observation/state, start: 7}
action:
  - {name: position, meaning: position_delta, size: 3, source: steps/action}
  - {name: rotation, meaning: rotation_delta, size: 3, rotation: axis_angle, source: steps/action, start: 3}
  - {name: gripper, meaning: gripper, size: 1, unit: command, open: -1, closed: 1, source: steps/action, start: 6}
assumed:
  action: the rotation is an axis times an angle, and the gripper command runs from -1 (open) to 1 (closed).
  pictures.colour: red and blue are swapped, as in Open X's copy. For a mended one, add --set pictures.colour=rgb.
