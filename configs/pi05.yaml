# Fine-tunes all of pi0.5, with LeRobot's rates. Its tokenizer, google/paligemma-3b-pt-224, is gated.
model: lerobot/pi05_base
policy:
  type: lerobot
  name: pi05
  config:
    dtype: bfloat16  # of the weights when it acts
    train_expert_only: false  # true needs far less memory
data: {held_out: 0.05}
optimizer: {lr: 2.5e-5, warmup_steps: 1000, betas: [0.9, 0.95], weight_decay: 0.01, ema: false}
batch: 32
compile: false
steps: 30000
save_every: 3000
