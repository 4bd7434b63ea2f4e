# PushT on the seeds that `lerobot-eval` takes by default.
tasks: [gym:gym_pusht/PushT-v0]
episodes: 50
seed: 1000
