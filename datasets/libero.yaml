# LIBERO's demonstration files. Each row's observation was taken after that row's action.
format: robomimic
robot: panda
fps: 20
pictures: {flip: vertical}
cameras:
  - {name: agentview, source: obs/agentview_rgb}
  - {name: eye_in_hand, source: obs/eye_in_hand_rgb, view: wrist}
state:
  - {name: position, meaning: position, size: 3, unit: m, source: obs/ee_pos}
  - {name: rotation, meaning: rotation, size: 3, unit: rad, rotation: axis_angle, source: obs/ee_ori}
  - {name: fingers, meaning: other, size: 2, unit: m, source: obs/gripper_states}
action:
  - {name: position, meaning: position_delta, size: 3, unit: 0.05 m, source: actions}
  - {name: rotation, meaning: rotation_delta, size: 3, unit: 0.5 rad, rotation: axis_angle, source: actions, start: 3}
  - {name: gripper, meaning: gripper, size: 1, unit: command, open: -1, closed: 1, source: actions, start: 6}
assumed:
  pictures.flip: the pictures are stored upside down, and are set upright. Evaluations built on OpenVLA, openpi or LeRobot turn them by 180 degrees; for those add --set pictures.flip=both.
