"""This package converts recordings to LeRobot v3 data sets, and reads windows of those for training."""
