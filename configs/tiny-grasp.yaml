# The tiny Cosmos3 with the precision that a grasp needs: its VAE is not random, and it trains for longer.
model: tiny-trained-vae
policy:
  chunk: 4
  pad_windows: true  # an episode's last steps are those that stop at the goal
  robot: {canvas: [64, 64]}
  actions_see_future: false
  action_lr_factor: 3
  prompt_dropout: 0
  sampling_steps: 1
  execute: 2  # with 1, it may hover over the cube and never close the gripper
data: {held_out: 0.02}
optimizer: {lr: 2.0e-3, warmup_steps: 50, ema: false}
batch: 64
precision: float32
steps: 4000
save_every: 4000
save_untrained: true
held_out_windows: 256
loader_threads: 1
