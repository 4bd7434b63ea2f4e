# GenRobot's RealOmni: a person holds a gripper in each hand. A pose is that of the hand's camera.
# Nothing is commanded, so a frame's action is the next frame's state.
format: realomni
robot: genrobot_grippers
fps: 30
cameras:
  - {name: left_wrist, source: /robot0/sensor/camera0/compressed, view: wrist}
  - {name: right_wrist, source: /robot1/sensor/camera0/compressed, view: wrist}
state:
  - {name: left_position, meaning: position, size: 3, unit: m, source: /robot0/vio/eef_pose}
  - {name: left_rotation, meaning: rotation, size: 4, unit: '1', rotation: quat_xyzw, source: /robot0/vio/eef_pose, start: 3}
  - {name: left_gripper, meaning: gripper, size: 1, unit: m, open: 0.103, closed: 0, source: /robot0/sensor/magnetic_encoder}
  - {name: right_position, meaning: position, size: 3, unit: m, source: /robot1/vio/eef_pose}
  - {name: right_rotation, meaning: rotation, size: 4, unit: '1', rotation: quat_xyzw, source: /robot1/vio/eef_pose, start: 3}
  - {name: right_gripper, meaning: gripper, size: 1, unit: m, open: 0.103, closed: 0, source: /robot1/sensor/magnetic_encoder}
action:
  - {name: left_position, meaning: position, size: 3, unit: m, source: /robot0/vio/eef_pose, shift: 1}
  - {name: left_rotation, meaning: rotation, size: 4, unit: '1', rotation: quat_xyzw, source: /robot0/vio/eef_pose, start: 3, shift: 1}
  - {name: left_gripper, meaning: gripper, size: 1, unit: m, open: 0.103, closed: 0, source: /robot0/sensor/magnetic_encoder, shift: 1}
  - {name: right_position, meaning: position, size: 3, unit: m, source: /robot1/vio/eef_pose, shift: 1}
  - {name: right_rotation, meaning: rotation, size: 4, unit: '1', rotation: quat_xyzw, source: /robot1/vio/eef_pose, start: 3, shift: 1}
  - {name: right_gripper, meaning: gripper, size: 1, unit: m, open: 0.103, closed: 0, source: /robot1/sensor/magnetic_encoder, shift: 1}
