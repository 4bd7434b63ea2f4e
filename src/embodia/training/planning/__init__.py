"""This package trains a planner: its objective, its questions, and its accuracy on held-out episodes."""
