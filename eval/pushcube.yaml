# A policy that ignores its camera and sweeps down the middle solves about a quarter of these.
tasks: [maniskill:PushCube-v1]
episodes: 50
