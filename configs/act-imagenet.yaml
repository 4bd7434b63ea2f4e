# The small ACT of the recipe `act`, with a backbone that was trained on ImageNet, and larger pictures.
model: new
policy:
  type: lerobot
  name: act
  view_size: [64, 64]
  backbone_weights: timm/resnet18.a1_in1k
  config:
    chunk_size: 4
    n_action_steps: 2
    dim_model: 128
    n_heads: 4
    dim_feedforward: 256
    n_encoder_layers: 2
    n_vae_encoder_layers: 1
    pre_norm: true
    dropout: 0
    optimizer_lr_backbone: 1.0e-6  # only its ratio to `optimizer_lr`, 1.0e-5, counts
data: {held_out: 0.02}
optimizer: {lr: 1.0e-3, warmup_steps: 30, weight_decay: 1.0e-4, clip_norm: 10, ema: false}
batch: 32
precision: float32
compile: false
steps: 1000
save_every: 1000
held_out_windows: 64
loader_threads: 1
