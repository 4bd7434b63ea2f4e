"""This package holds the evaluate stage."""
