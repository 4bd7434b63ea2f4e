# RT-1 (Open X: `fractal20220817_data`). The gripper's command is a change: above 0 closes, below 0 opens.
format: rlds
robot: google_robot
fps: 3
task: [steps/observation/natural_language_instruction]
cameras:
  - {name: image, source: steps/observation/image}
state:
  - {name: position, meaning: position, size: 3, source: steps/observation/base_pose_tool_reached}
  - {name: rotation, meaning: rotation, size: 4, unit: '1', rotation: quat_xyzw, source: steps/observation/base_pose_tool_reached, start: 3}
  - {name: gripper, meaning: gripper, size: 1, unit: fraction, open: 0, closed: 1, source: steps/observation/gripper_closed}
action:
  - {name: position, meaning: position_delta, size: 3, source: steps/action/world_vector}
  - {name: rotation, meaning: rotation_delta, size: 3, rotation: euler_xyz, source: steps/action/rotation_delta}
  - {name: gripper_change, meaning: other, size: 1, unit: command, source: steps/action/gripper_closedness_action}
assumed:
  state: the quaternion's order is x, y, z, w.
