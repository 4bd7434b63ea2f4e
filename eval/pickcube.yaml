# As in ManiSkill's own baselines, the goal is hidden from the camera, and its position is part of the state.
tasks: [maniskill:PickCube-v1]
episodes: 100
end_at_success: true
simulator: {extra_state: true, light_meshes: true}
