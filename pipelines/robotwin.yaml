# Nano on one task of RoboTwin 2: its expert's demonstrations, then its own protocol, clean and randomised.
# It needs a RoboTwin installation: see docs/guides/robotwin.md.
data:
  blocks: {record: "robotwin:stack_blocks_two", episodes: 50}
train: {recipe: nano-robotwin}
eval: {suite: robotwin, select: true}
cluster: {nodes: 1, gpus_per_node: 8}
