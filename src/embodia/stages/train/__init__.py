"""This package holds the train stage."""
