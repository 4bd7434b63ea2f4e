# Freiburg Franka Play (Open X: `taco_play`). Its description says that -1 opens the gripper, and Octo's
# loader takes 1 as open, so the sense is left unknown.
format: rlds
robot: panda
fps: 15
task: [steps/observation/natural_language_instruction]
cameras:
  - {name: rgb_static, source: steps/observation/rgb_static}
  - {name: rgb_gripper, source: steps/observation/rgb_gripper, view: wrist}
state:
  - {name: position, meaning: position, size: 3, source: steps/observation/robot_obs}
  - {name: rotation, meaning: rotation, size: 3, unit: rad, rotation: euler_xyz, source: steps/observation/robot_obs, start: 3}
  - {name: gripper, meaning: gripper, size: 1, source: steps/observation/robot_obs, start: 6}
  - {name: joints, meaning: joint_position, size: 7, unit: rad, source: steps/observation/robot_obs, start: 7}
action:
  - {name: position, meaning: position_delta, size: 3, source: steps/action/rel_actions_world}
  - {name: rotation, meaning: rotation_delta, size: 3, rotation: euler_xyz, source: steps/action/rel_actions_world, start: 3}
  - {name: gripper, meaning: gripper, size: 1, unit: command, source: steps/action/rel_actions_world, start: 6}
assumed:
  action: the angles are about x, y and z, although the description lists yaw, pitch and roll.
