"""This package holds the imagine stage."""
