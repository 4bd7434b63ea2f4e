# A start for your own robot: copy this file, and change what differs. docs/reference/recipe-keys.md lists every key.
# These values are a reasoned start from NVIDIA's LIBERO recipe. They have not been tuned on real weights.

# Edge is the smallest. Nano and Super, a folder, or one of your own checkpoints also go here.
model: nvidia/Cosmos3-Edge

policy:
  # LoRA trains the attention's projections and the action heads, and fits one GPU.
  # Remove this line to train the whole generator, and lower `lr` to 5.0e-5.
  lora_rank: 16
  # Actions predicted at once: about a second's worth, and a multiple of 4.
  chunk: 16
  # How many of them the robot carries out before it asks again.
  execute: 8
  # Also train on an episode's last frames, by repeating its last row. Short episodes need this.
  pad_windows: true
  # Crop and colour jitter help with real cameras. Without them, latents are cached and steps are faster.
  # For example: {crop: 0.95, colour: 1, camera_dropout: 0.1}
  augment: false
  sampling_steps: 10
  robot:
    # Each camera is resized to this height and width. The cost of a step grows with the pixels.
    view_size: [192, 256]
    # By default, every camera is used, the state is shown, and both it and the actions are normalised.
    # cameras: [top, wrist]
    # state_row: false

data:
  # These episodes give `held_out_loss` and `action_error` at each checkpoint.
  held_out: 0.05
  successful_only: true

optimizer: {lr: 5.0e-4, warmup_steps: 100}
# Windows in an optimizer step, over all GPUs. `embodia plan` shows how it is split into passes.
batch: 64
steps: 4000
save_every: 500
