# An RDT of 0.6 million parameters, with small encoders of its own. It learns a simple task on a CPU.
model: tiny
policy:
  type: rdt
  chunk: 4
  history: 1
  condition_dropout: 0
  execute: 2
data: {held_out: 0.04}
optimizer: {lr: 1.5e-3, warmup_steps: 50, weight_decay: 0.01, ema: false}
batch: 32
precision: float32
compile: false
steps: 1200
save_every: 600
held_out_windows: 64
loader_threads: 1
