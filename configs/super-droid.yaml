# NVIDIA's DROID policy recipe with Super in place of Nano. NVIDIA publishes none for Super.
model: nvidia/Cosmos3-Super
policy:
  chunk: 32
  robot: {domain: 8, view_size: [360, 640], normalise: false}
  augment: true
  sampling_steps: 4
  guidance: 3
data:
  windows_per_span: 32  # NVIDIA reads each episode in sequence
  successful_only: true
optimizer:
  lr: 8.0e-5  # NVIDIA's 2e-4 times its schedule's factor of 0.4
  decay_steps: 100000
batch: 8192
steps: 10000
save_every: 1000
