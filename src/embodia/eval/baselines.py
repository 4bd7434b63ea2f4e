"""This module names the guesses without a model that predictions are compared with."""

BASELINES = {
    "first_frame": "repeating the first frame",
    "mean_action": "the mean action",
    "standing_still": "standing still",
}
