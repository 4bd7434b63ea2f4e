# NVIDIA's LIBERO-10 policy recipe. docs/guides/reproduce-libero.md goes through the run.
model: nvidia/Cosmos3-Nano
policy:
  chunk: 16
  robot: {domain: 5, view_size: [256, 256], state_row: false, rot6d: true}
  sampling_steps: 30
data: {held_out: 0.01}
optimizer: {lr: 5.0e-5, warmup_steps: 500, decay_steps: 16000}
batch: 2048
steps: 2000
save_every: 500
plan_card: libero
