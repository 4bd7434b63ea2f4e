# LeRobot's Diffusion Policy at its published size, with the ImageNet backbone.
model: new
policy:
  type: lerobot
  name: diffusion
  config:
    # About two seconds of actions are predicted, and half of them carried out.
    horizon: 64
    n_action_steps: 32
    # To train the backbone from nothing:
    # pretrained_backbone_weights: null
    # use_group_norm: true
data: {held_out: 0.05}
optimizer: {lr: 1.0e-4, warmup_steps: 500, betas: [0.95, 0.999], weight_decay: 1.0e-6, clip_norm: 10}
batch: 64
steps: 100000
save_every: 10000
