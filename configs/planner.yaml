# Teaches SmolVLM-256M to name a robot's next subtask. It runs on a CPU. See docs/guides/planner.md.
# For a larger model, give --model, and on a GPU --set precision=bfloat16.
model: HuggingFaceTB/SmolVLM-256M-Instruct
policy:
  type: planner
  lora_rank: 16
  # Each camera's picture is one square of this side. At 256, it takes a quarter of the tokens.
  picture_size: 512
objective: {type: planning}
data: {held_out: 0.1}
optimizer: {lr: 5.0e-4, warmup_steps: 10, weight_decay: 0, ema: false}
batch: 16
precision: float32
compile: false
steps: 500
save_every: 250
held_out_windows: 128
