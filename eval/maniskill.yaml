# The four tasks that have experts, under end-effector control, seen by one camera.
tasks: [maniskill:PushCube-v1, maniskill:PullCube-v1, maniskill:PickCube-v1, maniskill:StackCube-v1]
episodes: 50
