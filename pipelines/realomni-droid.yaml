# A robot's data, mixed with RealOmni's recordings of people who hold grippers. Each embodiment gets its own
# action heads, and DROID's is the one that is scored. The weights have not been tuned on real data.
data:
  # To leave out idle frames: --set data.droid.set.droid_labels=FOLDER, with keep_ranges_1_0_1.json.
  droid: {source: "hf://datasets/nvidia/Cosmos3-DROID", card: droid, weight: 3}
  realomni:
    source: ./realomni  # a folder of its MCAP files
    set: {pictures.height: 480}  # from 1300
    weight: 1
train:
  recipe: nano-droid
  set:
    # The recipe's `policy.robot` is DROID's. This takes its place, and hand-held data's defaults apply.
    policy.robots.realomni: {view_size: [256, 320]}
eval: {suite: maniskill-droid, select: true}
cluster: {nodes: 32, gpus_per_node: 8}
