# LeRobot's ACT, small and with a random backbone. It learns a simple task on a laptop's CPU.
# For a real robot, train it at its published size with the ImageNet backbone: remove `view_size` and the
# keys under `config`, and take the values in the comments.
model: new
policy:
  type: lerobot
  name: act
  view_size: [32, 32]
  config:
    pretrained_backbone_weights: null
    chunk_size: 8
    n_action_steps: 2
    dim_model: 128
    n_heads: 4
    dim_feedforward: 256
    n_encoder_layers: 2
    n_vae_encoder_layers: 1
    pre_norm: true
    dropout: 0
    optimizer_lr_backbone: 2.0e-6  # only its ratio to `optimizer_lr`, 1.0e-5, counts
data: {held_out: 0.04}
optimizer: {lr: 1.0e-3, warmup_steps: 30, weight_decay: 1.0e-4, clip_norm: 10, ema: false}  # lr: 1.0e-5
batch: 32  # 8
precision: float32
compile: false
steps: 800  # 100000
save_every: 400  # 10000
held_out_windows: 64
loader_threads: 1  # 3
