# From recordings to an evaluated policy, on two cores.
data:
  pushcube: {record: "maniskill:PushCube-v1", episodes: 200}
train: {recipe: tiny, workers: 2}
eval: {suite: pushcube}
