"""This package stores trained policies, and finds and loads them again."""

from embodia.checkpoints.format import (
    EMA,
    FOLDER,
    MANIFEST,
    RESUME_MANIFEST,
    WEIGHTS,
    Checkpoint,
    Manifest,
    ResumeManifest,
    at,
    checksum,
    find,
    folders,
    of_run,
    step_folder,
)

__all__ = [
    "EMA",
    "FOLDER",
    "MANIFEST",
    "RESUME_MANIFEST",
    "WEIGHTS",
    "Checkpoint",
    "Manifest",
    "ResumeManifest",
    "at",
    "checksum",
    "find",
    "folders",
    "of_run",
    "step_folder",
]
