"""This package holds the base class of everything that is written as YAML or stored as JSON."""

from embodia.schema.base import Schema
from embodia.schema.stable import keys_at_default, stable_dump, stable_json

__all__ = ["Schema", "keys_at_default", "stable_dump", "stable_json"]
