"""From robot recordings to a fine-tuned, evaluated Cosmos3 policy.

The names in `__all__` are public. Every module below is internal, but for the three protocols.
"""

from embodia.api import evaluate, export, ingest, inspect, plan, record, run, train
from embodia.errors import InputError, Unfinished

__all__ = [
    "InputError",
    "Unfinished",
    "evaluate",
    "export",
    "ingest",
    "inspect",
    "plan",
    "record",
    "run",
    "train",
]
