# NVIDIA's DROID policy recipe with Nano, scored in ManiSkill with DROID's arm, cameras and rate.
data:
  # Any form of DROID will do, such as --set data.droid.source=s3://my-bucket/droid_rlds.
  # To try it first, add --set data.droid.limit=100: only those episodes are downloaded.
  # NVIDIA also leaves out idle frames: --set data.droid.set.droid_labels=FOLDER, with keep_ranges_1_0_1.json.
  droid: {source: "hf://datasets/nvidia/Cosmos3-DROID", card: droid}
train: {recipe: nano-droid}
eval: {suite: maniskill-droid, select: true}
cluster: {nodes: 32, gpus_per_node: 8}  # as NVIDIA ran it; `embodia plan nano-droid` gives the smallest
