"""This package trains a planner: its questions, and its accuracy on held-out episodes."""
