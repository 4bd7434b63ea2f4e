"""Recordings in, LeRobot v3 out, and windows of it for training."""
