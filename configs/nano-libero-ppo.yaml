# PPO for a policy of the recipe `nano-libero`. It is untuned. The rate and the round's size are RLinf's for pi0.5.
policy:
  sampling_steps: 4  # only the last step learns, and of four it covers most of the way
  action_lr_factor: 1
objective: {type: ppo, epochs: 2, kl_limit: 0.5}  # the KL is summed over a chunk's 160 values
rollout: {episodes: 512, eval_episodes: 20}
optimizer: {lr: 5.0e-6, decay_steps: 100000}
batch: 2048
steps: 1000
save_every: 100
plan_recipe: nano-libero
