"""This package holds the base class of everything that is written as YAML or stored as JSON."""

from embodia.schema.base import Schema

__all__ = ["Schema"]
