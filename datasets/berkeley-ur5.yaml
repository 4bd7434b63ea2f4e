# Berkeley Autolab UR5 (Open X: `berkeley_autolab_ur5`). The gripper's command is a change: 1 closes, -1 opens.
format: rlds
robot: ur5
fps: 5
task: [steps/observation/natural_language_instruction]
cameras:
  - {name: image, source: steps/observation/image}
  - {name: hand_image, source: steps/observation/hand_image, view: wrist, colour: bgr}
state:
  - {name: position, meaning: position, size: 3, source: steps/observation/robot_state, start: 6}
  - {name: rotation, meaning: rotation, size: 4, unit: '1', rotation: quat_xyzw, source: steps/observation/robot_state, start: 9}
  - {name: gripper, meaning: gripper, size: 1, source: steps/observation/robot_state, start: 13}
action:
  - {name: position, meaning: position_delta, size: 3, source: steps/action/world_vector}
  - {name: rotation, meaning: rotation_delta, size: 3, rotation: euler_xyz, source: steps/action/rotation_delta}
  - {name: gripper_change, meaning: other, size: 1, unit: command, source: steps/action/gripper_closedness_action}
assumed:
  state: the quaternion's order is x, y, z, w.
  cameras.hand_image.colour: red and blue are swapped in the wrist camera, as in Open X's copy.
