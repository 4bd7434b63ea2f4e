"""This package holds the protocols that a simulator implements, and the built-in simulators."""

from embodia.simulators.protocols import (
    Arm,
    Demonstrator,
    Drivable,
    Replayer,
    Scenes,
    Segmented,
    Segmenter,
    Setup,
    Simulator,
    Status,
    Take,
    TellsSubtasks,
    create,
)

__all__ = [
    "Arm",
    "Demonstrator",
    "Drivable",
    "Replayer",
    "Scenes",
    "Segmented",
    "Segmenter",
    "Setup",
    "Simulator",
    "Status",
    "Take",
    "TellsSubtasks",
    "create",
]
