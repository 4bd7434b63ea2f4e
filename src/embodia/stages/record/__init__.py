"""This package holds the record stage."""
