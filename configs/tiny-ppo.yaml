# PPO for a policy of the recipe `tiny`. It is tuned on the suite `pushcube-bias`, for a laptop's CPU.
policy: {sampling_steps: 1, action_only: true}  # acting is most of the cost
objective: {type: ppo, noise: 0.25, discount: 0.95, gae_lambda: 0.9, epochs: 2, kl_limit: 0.2}
rollout: {episodes: 32}
optimizer: {lr: 5.0e-5, decay_steps: 1000}
batch: 64
steps: 200
save_every: 100
compile: false
plan_recipe: tiny
