# Stanford HYDRA (Open X: `stanford_hydra_dataset_converted_externally_to_rlds`).
format: rlds
robot: panda
fps: 10
task: [steps/language_instruction]
pictures: {colour: bgr}
cameras:
  - {name: image, source: steps/observation/image}
  - {name: wrist_image, source: steps/observation/wrist_image, view: wrist}
state:
  - {name: position, meaning: position, size: 3, source: steps/observation/state}
  - {name: rotation, meaning: rotation, size: 3, unit: rad, rotation: euler_xyz, source: steps/observation/state, start: 7}
  - {name: joints, meaning: joint_position, size: 7, unit: rad, source: steps/observation/state, start: 10}
  - {name: gripper, meaning: gripper, size: 1, source: steps/observation/state, start: 24}
action:
  - {name: position, meaning: position_delta, size: 3, source: steps/action}
  - {name: rotation, meaning: rotation_delta, size: 3, rotation: euler_xyz, source: steps/action, start: 3}
  - {name: gripper, meaning: gripper, size: 1, unit: command, open: 0, closed: 1, source: steps/action, start: 6}
assumed:
  pictures.colour: red and blue are swapped, as in Open X's copy. For a mended one, add --set pictures.colour=rgb.
