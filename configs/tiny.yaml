# A Cosmos3 of a million parameters with random weights. It learns a simple task on a laptop's CPU.
model: tiny
policy:
  chunk: 8
  pad_windows: true  # its episodes are hardly longer than a chunk
  robot: {canvas: [64, 64]}
  action_lr_factor: 3
  prompt_dropout: 0
  sampling_steps: 2
  execute: 2
data: {held_out: 0.04}
optimizer: {lr: 2.0e-3, warmup_steps: 20, ema: false}
batch: 32
precision: float32
steps: 1200
save_every: 600
save_untrained: true
held_out_windows: 64
loader_threads: 1
