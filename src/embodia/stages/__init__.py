"""This package holds the stages: the steps that lead from recordings to a served policy."""
