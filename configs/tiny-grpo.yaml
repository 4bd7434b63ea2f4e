# GRPO for a policy of the recipe `tiny`. It is tuned on the suite `pushcube-bias`, for a laptop's CPU.
policy: {sampling_steps: 1, action_only: true}  # acting is most of the cost
objective: {type: grpo, noise: 0.35, group_size: 8, epochs: 2}
rollout: {episodes: 32}
optimizer: {lr: 5.0e-5, decay_steps: 1000}
batch: 64
steps: 90
save_every: 30
compile: false
plan_recipe: tiny
