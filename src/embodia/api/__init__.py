"""This package offers the commands as functions. The commands themselves call them.

Each returns what its command prints with --json, and raises what its command reports. Arguments are named
after the flags, and `overrides` holds the keys of --set. A function imports its code when it is called, so
that `import embodia` is instant.
"""

from embodia.api.curating import edit, inspect, view
from embodia.api.data import augment, imagine, ingest, record
from embodia.api.deploying import drive, export, serve
from embodia.api.evaluating import evaluate
from embodia.api.opening import connect, load_policy, open_dataset
from embodia.api.starting import doctor, init, run
from embodia.api.training import plan, reinforce, train, ui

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
