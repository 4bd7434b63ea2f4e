# Fine-tunes GR00T N1.5's action head, with the rates and the augmentation of NVIDIA's trainer.
# Give your own checkpoint with --model. A new project should start from N1.7, with the recipe `groot`.
model: nvidia/GR00T-N1.5-3B
policy:
  type: groot-n15
  augment: true
data: {held_out: 0.05}
optimizer: {lr: 1.0e-4, warmup_steps: 500, betas: [0.95, 0.999], weight_decay: 1.0e-5, ema: false}
batch: 32
compile: false
steps: 10000
save_every: 1000
