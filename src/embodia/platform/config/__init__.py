"""This package reads the YAML files that users write, and applies `--set` to them."""
