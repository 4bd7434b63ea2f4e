"""This package holds PPO and GRPO, the objectives of reinforcement learning."""
