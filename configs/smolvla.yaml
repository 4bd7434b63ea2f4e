# Fine-tunes SmolVLA's action expert, with LeRobot's rates. It needs the extra `smolvla`.
model: lerobot/smolvla_base
policy: {type: lerobot, name: smolvla}
data: {held_out: 0.05}
optimizer: {lr: 1.0e-4, warmup_steps: 1000, betas: [0.9, 0.95], weight_decay: 0, clip_norm: 10, ema: false}
batch: 64
compile: false
steps: 20000
save_every: 2000
