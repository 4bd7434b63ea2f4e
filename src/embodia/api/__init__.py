"""This package offers the commands as functions. The commands themselves call them.

Each returns what its command prints with --json, and raises what its command reports. Arguments are named
after the flags, and `overrides` holds the keys of --set. A function imports its code when it is called, so
that `import embodia` is instant.
"""

from embodia.api.augmenting import augment
from embodia.api.opening import connect, load_policy, open_dataset
from embodia.api.stages import drive, evaluate, export, imagine, ingest, record, run, serve
from embodia.api.tools import doctor, edit, init, inspect, plan, ui, view
from embodia.api.training import reinforce, train

__all__ = [
    "augment",
    "connect",
    "doctor",
    "drive",
    "edit",
    "evaluate",
    "export",
    "imagine",
    "ingest",
    "init",
    "inspect",
    "load_policy",
    "open_dataset",
    "plan",
    "record",
    "reinforce",
    "run",
    "serve",
    "train",
    "ui",
    "view",
]
