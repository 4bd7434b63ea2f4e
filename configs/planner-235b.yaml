# Teaches Qwen3-VL-235B-A22B to name a robot's next subtask, with its 128 experts spread over the GPUs.
# These values are a reasoned start, and have not been tuned. To train the whole language model, experts
# included, set lora_rank to null and lower lr to 5.0e-6.
model: Qwen/Qwen3-VL-235B-A22B-Instruct
policy:
  type: planner
  lora_rank: 32
  picture_size: 512
objective: {type: planning}
data: {held_out: 0.05}
optimizer: {lr: 1.0e-4, warmup_steps: 50, weight_decay: 0, ema: false}
batch: 128
compile: false
steps: 2000
save_every: 500
