# The demo's policy meets an arm with a steady bias, and recovers by practice, on two cores.
data:
  pushcube: {record: "maniskill:PushCube-v1", episodes: 200}
train: {recipe: tiny, workers: 2}
reinforce: {recipe: tiny-ppo, suite: pushcube-bias}
eval: {suite: pushcube-bias}
reuse: runs/demo  # the first three stages are the demo's
