"""This package holds the imagine stage."""

from embodia.stages.imagine.stage import Imagine

__all__ = ["Imagine"]
