"""This package runs a whole job from one YAML file, and reuses the stages that are done."""
