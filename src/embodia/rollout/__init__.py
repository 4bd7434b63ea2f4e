"""This package runs policies in simulators, and collects their trajectories."""
