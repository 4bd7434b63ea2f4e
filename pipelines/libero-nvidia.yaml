# NVIDIA's LIBERO-10 run: its copy of the demonstrations, its recipe and its protocol.
# It needs the extra `libero`: see docs/guides/libero.md.
data:
  libero: {source: "hf://datasets/nvidia/LIBERO_LeRobot_v3/libero_10", card: libero-nvidia}
train: {recipe: nano-libero}
eval: {suite: libero-10}  # without `select`, whose final score would come from other scenes than the benchmark's
cluster: {nodes: 2, gpus_per_node: 8}  # as NVIDIA ran it; `embodia plan nano-libero` gives the smallest
