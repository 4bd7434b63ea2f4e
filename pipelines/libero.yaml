# Nano on LIBERO-10, from LIBERO's own demonstrations to a score for every checkpoint.
# It needs the extra `libero`: see docs/guides/libero.md. NVIDIA's number comes from the pipeline `libero-nvidia`.
data:
  libero: {source: "hf://datasets/yifengzhu-hf/LIBERO-datasets/libero_10", card: libero}
train: {recipe: nano-libero}
eval:
  suite: libero-10
  set: {simulator.size: 128}  # as in the demonstrations
cluster: {nodes: 1, gpus_per_node: 8}
