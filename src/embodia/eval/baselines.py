"""This module names the model-free baselines that a world model's predictions are compared with."""

BASELINES = {
    "first_frame": "repeating the first frame",
    "mean_action": "the mean action",
    "standing_still": "standing still",
}
