# PushCube with an arm that adds 0.35 of its range to every sideways command, as after a bad calibration.
tasks: [maniskill:PushCube-v1]
variations: [bias_position_y_0.35]
episodes: 50
end_at_success: true
simulator:
  steps: 24  # the expert needs about 14
  light_meshes: true  # these two make an episode several times cheaper on a CPU
  rebuild: false
  block: 16  # the policy answers 16 episodes in the time of four
