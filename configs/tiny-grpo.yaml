# GRPO for a policy of the recipe `tiny`, on a laptop's CPU.
policy: {sampling_steps: 1, action_only: true}  # acting is most of the cost
objective: {type: grpo, noise: 0.25, group_size: 8, epochs: 2, kl_limit: 0.2}
rollout: {episodes: 32}
optimizer: {lr: 5.0e-5, decay_steps: 1000}
batch: 64
steps: 150
save_every: 50
compile: false
plan_recipe: tiny
