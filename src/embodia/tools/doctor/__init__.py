"""This package checks that a machine, its services and a model's weights work."""
