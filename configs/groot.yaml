# Fine-tunes GR00T N1.7's action head, with LeRobot's rates. It needs the extra `groot`.
# NVIDIA's model is not in LeRobot's format, so the configuration names it and LeRobot builds on it.
model: new
policy:
  type: lerobot
  name: groot
  config:
    base_model_path: nvidia/GR00T-N1.7-3B
    n_action_steps: 16
data: {held_out: 0.05}
optimizer: {lr: 1.0e-4, warmup_steps: 500, betas: [0.9, 0.999], weight_decay: 1.0e-5, ema: false}
batch: 32
compile: false
steps: 10000
save_every: 1000
