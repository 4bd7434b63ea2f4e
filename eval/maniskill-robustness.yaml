# The suite `maniskill`, with one thing changed at a time. All variations share their seeds.
tasks: [maniskill:PushCube-v1, maniskill:PullCube-v1, maniskill:PickCube-v1, maniskill:StackCube-v1]
variations: [nominal, camera, light, colour, action_noise, delay]
episodes: 50
