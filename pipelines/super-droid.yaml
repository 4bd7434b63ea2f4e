# The job that Baidu's Baige team published: NVIDIA's DROID recipe with Super, on 512 GPUs.
# They measured its first 50 steps, which is --set train.set.steps=50.
data:
  # To leave out idle frames: --set data.droid.set.droid_labels=FOLDER, with keep_ranges_1_0_1.json.
  droid: {source: "hf://datasets/nvidia/Cosmos3-DROID", card: droid}
train:
  recipe: super-droid
  set: {batch: 16384}  # 32 for each GPU
eval: {suite: maniskill-droid, select: true}
cluster: {nodes: 64, gpus_per_node: 8}
