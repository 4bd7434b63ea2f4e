"""This package holds the commands that help around the stages: doctor, init, inspect and plan."""
