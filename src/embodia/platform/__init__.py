"""This package holds what the stages run on: Ray, MLflow, devices, files and the terminal."""
