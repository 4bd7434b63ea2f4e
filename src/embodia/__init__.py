"""Embodia leads from robot recordings to a fine-tuned, evaluated Cosmos3 policy.

The names in `__all__` are public. So are the plug-in protocols and their types, which
docs/contributing/plugins.md lists.
Every other module is internal.
"""

from embodia.api import (
    augment,
    connect,
    doctor,
    drive,
    edit,
    evaluate,
    export,
    imagine,
    ingest,
    init,
    inspect,
    load_policy,
    open_dataset,
    plan,
    record,
    reinforce,
    run,
    serve,
    train,
    ui,
    view,
)
from embodia.errors import InputError, Unfinished
from embodia.version import __version__ as __version__

__all__ = [
    "InputError",
    "Unfinished",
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
