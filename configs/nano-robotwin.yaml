# Cosmos3 Nano on RoboTwin's demonstrations. NVIDIA reserves the domain but has published no recipe for it:
# these values follow its LIBERO recipe, and have not been tuned on real weights.
model: nvidia/Cosmos3-Nano
policy:
  chunk: 32
  pad_windows: true  # a demonstration ends with the release that completes the task
  robot: {domain: 17, cameras: [head_camera, left_camera, right_camera], view_size: [240, 320]}
  sampling_steps: 10
data: {held_out: 0.04}
optimizer: {lr: 5.0e-5, warmup_steps: 500, decay_steps: 16000}
batch: 256
micro_batch: 16  # with auto, the plan chooses it; gradients accumulate, so the result is the same
steps: 8000
save_every: 1000
