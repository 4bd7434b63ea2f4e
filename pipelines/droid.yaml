# NVIDIA's DROID policy recipe with Nano, scored in ManiSkill with DROID's arm, cameras and rate.
data:
  # Any form of DROID will do, such as --set data.droid.source=s3://my-bucket/droid_rlds.
  # To try it first, add --set data.droid.limit=100: only those episodes are downloaded.
  droid: {source: "hf://datasets/lerobot/droid_1.0.1", card: droid}
train: {recipe: nano-droid}
eval: {suite: maniskill-droid, select: true}
cluster: {nodes: 32, gpus_per_node: 8}  # as NVIDIA ran it; `embodia plan nano-droid` gives the smallest
