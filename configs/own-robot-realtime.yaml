# A start for your own robot when it must move without pauses: copy this file, and change what differs.
# It is `own-robot` with action-only sampling, which docs/guides/fast-sampling.md explains.
# The values are reasoned for a 30 Hz arm, and have not been tuned on real weights.

# Edge is the smallest. Nano and Super, a folder, or one of your own checkpoints also go here.
model: nvidia/Cosmos3-Edge

policy:
  # LoRA trains the attention's projections and the action heads, and fits one GPU.
  # Remove this line to train the whole generator, and lower `lr` to 5.0e-5.
  lora_rank: 16
  # Training still predicts video, but the actions never attend to it, so acting leaves it out.
  # LeRobot's Cosmos3 has no such attention: run the policy with `embodia drive` or `embodia serve`.
  actions_see_future: false
  # Late answers are joined to the playing chunk by guidance. To train for that instead, give the most steps
  # that may pass while an answer is computed, such as `max_delay: 8`. That lowered the demo's score.
  # Actions predicted at once: a multiple of 4, and at least twice `max_delay`.
  chunk: 24
  # How many of them the robot carries out before it asks again: from `max_delay` to `chunk - max_delay`.
  execute: 12
  # Also train on an episode's last frames, by repeating its last row. Short episodes need this.
  pad_windows: true
  # Crop and colour jitter help with real cameras. Without them, latents are cached and steps are faster.
  # For example: {crop: 0.95, colour: 1, camera_dropout: 0.1}
  augment: false
  sampling_steps: 4
  robot:
    # Each camera is resized to this height and width. The cost of a step grows with the pixels.
    view_size: [192, 256]

data:
  # These episodes give `held_out_loss` and `action_error` at each checkpoint.
  held_out: 0.05
  successful_only: true

optimizer: {lr: 5.0e-4, warmup_steps: 100}
# Windows in an optimizer step, over all GPUs. `embodia plan` shows how it is split into passes.
batch: 64
steps: 4000
save_every: 500
