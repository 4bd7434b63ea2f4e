"""This module tells which parts hold the same quantity, and gives the factors between their values."""

import math
import re
from dataclasses import dataclass

import numpy as np

from embodia.embodiment.parts import Part, Parts, columns, width

# These are the units that are converted, each with its size in the first of its table.
_LENGTHS = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_ANGLES = dict.fromkeys(("rad", "radian", "radians"), 1.0)
_ANGLES |= dict.fromkeys(("deg", "degree", "degrees", "°"), math.pi / 180)
_PER_SECOND = "/s"
_NO_UNIT = ("1", "unknown")  # as the unit of a quaternion or of `rot6d`
_SCALED_UNIT = re.compile(r"-?[\d.]+ \S+")  # such as "0.05 m", which is that of a controller's command


def is_alike(a: Part, b: Part) -> bool:
    """Tell whether two parts hold the same quantity, up to what `gripper_conversion` can change."""
    if (a.size, a.meaning, a.rotation) != (b.size, b.meaning, b.rotation):
        return False
    if a.open is not None or b.open is not None:
        return a.open is not None and b.open is not None
    return a.unit == b.unit


def is_convertible(a: Part, b: Part) -> bool:
    """Tell whether the values of one part can be turned exactly into those of the other."""
    if is_alike(a, b):
        return True
    if a.meaning != b.meaning or a.open is not None or b.open is not None:
        return False
    if not a.rotation:
        return a.size == b.size and unit_ratio(a.unit, b.unit) is not None
    if all(part.unit in _ANGLES or (part.unit in _NO_UNIT and not part.has_unit) for part in (a, b)):
        return True
    if a.unit != b.unit:
        return False
    # One scale on both sides stretches the angle about the axis, which commutes with all but Euler's form.
    is_scaled = a.unit.endswith(" rad") and "euler_xyz" not in (a.rotation, b.rotation)
    return is_scaled or not (a.has_unit or b.has_unit)


def unit_ratio(source: str, target: str) -> float | None:
    """Return the factor that takes values from one unit to another, or None if they are not converted."""
    if source.endswith(_PER_SECOND) != target.endswith(_PER_SECOND):
        return None
    source = source.removesuffix(_PER_SECOND)
    target = target.removesuffix(_PER_SECOND)
    for sizes in (_LENGTHS, _ANGLES):
        if source in sizes and target in sizes:
            return sizes[source] / sizes[target]
    return None


def why_not_converted(expected: Parts, actual: Parts) -> str:
    """Return a clause that names the first part which means the same on both sides, and still differs."""
    for a, b in zip(expected, actual, strict=False):
        if a.meaning != b.meaning or (a.size != b.size and not a.rotation):
            break
        if is_convertible(a, b):
            continue
        if (a.open is None) != (b.open is None):
            return f", and only one says when {a.name} is open and closed"
        if any(_SCALED_UNIT.fullmatch(part.unit) for part in (a, b)):
            return f", and {a.name} is a scaled command, which is not converted"
        return f", and no exact conversion is known for {a.name} between the units {a.unit} and {b.unit}"
    return ""


@dataclass(frozen=True)
class Affine:
    """An affine map takes `values`, [..., width], to float32 `values * scale + offset`."""

    scale: np.ndarray  # [width]
    offset: np.ndarray  # [width]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (values * self.scale + self.offset).astype(np.float32)

    def inverse(self, values: np.ndarray) -> np.ndarray:
        """Undo the map."""
        return ((values - self.offset) / self.scale).astype(np.float32)


def gripper_conversion(source: Parts, target: Parts) -> Affine:
    """Return the map that takes each gripper's open and closed values in `source` to those in `target`.

    It leaves all other columns as they are, and so too a gripper whose values are unknown on either side.
    """
    scale = np.ones(width(source))
    offset = np.zeros(width(source))
    for (old, where), new in zip(columns(source), target, strict=True):
        if old.open is None or old.closed is None or new.open is None or new.closed is None:
            continue
        scale[where] = (new.open - new.closed) / (old.open - old.closed)
        offset[where] = new.closed - old.closed * scale[where]
    return Affine(scale, offset)
