# A Panda as a RoboTwin embodiment. Lists of two are for the left arm and the right.
urdf_path: panda.urdf
srdf_path: panda.srdf
move_group: [panda_hand, panda_hand]
ee_joints: [panda_hand_joint, panda_hand_joint]
arm_joints_name:
  - &joints [panda_joint1, panda_joint2, panda_joint3, panda_joint4, panda_joint5, panda_joint6, panda_joint7]
  - *joints
gripper_name:
  - &gripper {base: panda_finger_joint1, mimic: [[panda_finger_joint2, 1, 0]]}
  - *gripper
homestate:
  - &home [0, 0.196, 0, -2.618, 0, 2.942, 0.785]
  - *home
robot_pose:
  - &pose [0, -0.65, 0.75, 0.707, 0, 0, 0.707]
  - *pose
grasp_perfect_direction: [right, left]
gripper_bias: 0.08
gripper_scale: [-0.01, 0.05]
rotate_lim: [0.1, 0.8]
delta_matrix: [[0, 0, 1], [0, -1, 0], [1, 0, 0]]
global_trans_matrix: [[1, 0, 0], [0, -1, 0], [0, 0, -1]]
static_camera_list:
  - {name: head_camera, position: [-0.032, -0.45, 1.35], forward: [0, 0.6, -0.8], left: [-1, 0, 0]}
