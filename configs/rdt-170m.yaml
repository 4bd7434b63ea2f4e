# Fine-tunes RDT-170M with its authors' optimizer, which keeps its rate. docs/guides/rdt.md says which robots fit.
model: robotics-diffusion-transformer/rdt-170m
policy:
  type: rdt
  augment: {colour: 0.5}  # the authors jitter a third of the pictures about twice as strongly
  execute: 16  # the authors carry out all 64, at 25 Hz
data: {held_out: 0.05}
optimizer: {lr: 1.0e-4, decay_steps: 1000000000, betas: [0.9, 0.999], weight_decay: 0.01, ema: false}
batch: 32  # the authors take so many on each GPU
steps: 200000
save_every: 10000
