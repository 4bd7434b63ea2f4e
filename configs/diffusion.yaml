# LeRobot's Diffusion Policy, small and with a random backbone, so that it runs on a laptop's CPU.
# For a real robot, train it at its published size with the ImageNet backbone: remove `view_size` and the
# keys under `config`, and take the values in the comments.
model: new
policy:
  type: lerobot
  name: diffusion
  view_size: [64, 64]
  config:
    pretrained_backbone_weights: null
    use_group_norm: true
    horizon: 8
    n_action_steps: 2
    down_dims: [64, 128]
    noise_scheduler_type: DDIM
    num_inference_steps: 5
data: {held_out: 0.04}
optimizer:
  lr: 1.0e-3  # 1.0e-4
  warmup_steps: 30  # 500
  betas: [0.95, 0.999]
  weight_decay: 1.0e-6
  clip_norm: 10
batch: 16  # 64
precision: float32
compile: false
steps: 1000  # 100000
save_every: 500  # 10000
held_out_windows: 64
loader_threads: 1  # 3
