"""This package stores trained policies, and finds and loads them again."""

from embodia.checkpoints.format import (
    EMA,
    FOLDER,
    MANIFEST,
    RESUME_MANIFEST,
    WEIGHTS,
    Checkpoint,
    Manifest,
    Precision,
    ResumeManifest,
    checksum,
    find,
    folders,
    holds_checkpoints,
    of_run,
    place,
)

__all__ = [
    "EMA",
    "FOLDER",
    "MANIFEST",
    "RESUME_MANIFEST",
    "WEIGHTS",
    "Checkpoint",
    "Manifest",
    "Precision",
    "ResumeManifest",
    "checksum",
    "find",
    "folders",
    "holds_checkpoints",
    "of_run",
    "place",
]
