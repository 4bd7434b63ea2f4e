"""This package describes what a robot's pictures, states and actions mean.

The description, an `Embodiment`, travels with every data set, checkpoint and simulator. That is how Embodia
can tell whether a policy fits a robot.
"""

from embodia.embodiment.cameras import REVERSED_AXES, Camera, Orientation, flipped
from embodia.embodiment.conversions import Affine, gripper_conversion, is_convertible, unit_ratio
from embodia.embodiment.description import Embodiment
from embodia.embodiment.observations import Observation, Situation
from embodia.embodiment.parts import (
    ROTATION_SIZES,
    Meaning,
    Part,
    Parts,
    RotationForm,
    columns,
    list_parts,
    width,
)

__all__ = [
    "REVERSED_AXES",
    "ROTATION_SIZES",
    "Affine",
    "Camera",
    "Embodiment",
    "Meaning",
    "Observation",
    "Orientation",
    "Part",
    "Parts",
    "RotationForm",
    "Situation",
    "columns",
    "flipped",
    "gripper_conversion",
    "is_convertible",
    "list_parts",
    "unit_ratio",
    "width",
]
