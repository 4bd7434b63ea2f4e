"""This package holds the `embodia` command. It parses flags, calls `embodia.api`, and prints the results."""

from embodia.cli.application import app, main

__all__ = ["app", "main"]
