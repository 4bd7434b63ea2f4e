"""This module converts rotations between the forms that an embodiment names and SciPy's `Rotation`."""

import numpy as np
from scipy.spatial.transform import Rotation

from embodia.embodiment import Part, RotationForm, unit_ratio


def load(values: np.ndarray, form: RotationForm) -> Rotation:
    """Return the rotations that the rows of `values`, [rows, size], stand for. Angles are in radians."""
    if form == "euler_xyz":
        return Rotation.from_euler("xyz", values)
    if form == "axis_angle":
        return Rotation.from_rotvec(values)
    if form == "rot6d":
        return _from_rot6d(values)
    return Rotation.from_quat(values, scalar_first=form == "quat_wxyz")


def store(rotations: Rotation, form: RotationForm) -> np.ndarray:
    """Return the rotations as float64 [rows, size] in the given form. This undoes `load`."""
    if form == "euler_xyz":
        return rotations.as_euler("xyz", suppress_warnings=True)
    if form == "axis_angle":
        return rotations.as_rotvec()
    if form == "rot6d":
        matrix_columns = rotations.as_matrix().transpose(0, 2, 1)
        return matrix_columns[:, :2].reshape(-1, 6)
    return rotations.as_quat(scalar_first=form == "quat_wxyz")


def load_part(values: np.ndarray, part: Part) -> Rotation:
    """Return what `load` does for the values of a part, whose angles may be in degrees."""
    assert part.rotation
    return load(values.astype(float) * _radians_per_unit(part), part.rotation)


def store_part(rotations: Rotation, part: Part) -> np.ndarray:
    """Return the rotations in a part's form and unit. This undoes `load_part`."""
    assert part.rotation
    return store(rotations, part.rotation) / _radians_per_unit(part)


def _radians_per_unit(part: Part) -> float:
    """Return the size of a part's angles. A scaled or unknown unit is taken for radians."""
    return (unit_ratio(part.unit, "rad") or 1.0) if part.has_unit else 1.0


def spelled_within(values: np.ndarray, part: Part, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return a part's rotations in another spelling wherever that lies nearer to the range of each column."""
    if part.rotation == "rot6d":
        return values
    if part.has_unit:
        closest = closest_euler if part.rotation == "euler_xyz" else closest_axis_angle
        scale = _radians_per_unit(part)
        middles = np.broadcast_to((low + high) / 2, values.shape)
        other = closest(values * scale, middles * scale) / scale
    else:
        other = -values

    def distance(rows: np.ndarray) -> np.ndarray:
        return np.linalg.norm(rows - rows.clip(low, high), axis=1, keepdims=True)

    return np.where(distance(other) < distance(values), other, values)


def closest_euler(values: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the Euler angles, [rows, 3], of the same rotations that lie closest to `references`."""
    other_solution = values * [1, -1, 1] + np.pi
    candidates = np.stack([values, other_solution])
    candidates += 2 * np.pi * np.round((references - candidates) / (2 * np.pi))
    return _closest(candidates, references)


def closest_axis_angle(values: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the rotation vectors, [rows, 3], of the same rotations that lie closest to `references`."""
    lengths = np.linalg.norm(values, axis=1, keepdims=True)
    axes = np.divide(values, lengths, out=np.zeros_like(values), where=lengths > 0)
    the_other_way_round = values - 2 * np.pi * axes
    return _closest(np.stack([values, the_other_way_round]), references)


def _closest(candidates: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Choose for each row among `candidates`, [choices, rows, size]."""
    choices = np.linalg.norm(candidates - references, axis=2).argmin(axis=0)
    return candidates[choices, np.arange(len(references))]


def _from_rot6d(values: np.ndarray) -> Rotation:
    """Complete rotation matrices from their first two columns."""
    x = values[:, :3].astype(float)
    y = values[:, 3:].astype(float)
    # A model's columns are not quite orthonormal. As NVIDIA's decoder does, take the nearest rotation.
    u, _, vt = np.linalg.svd(np.stack([x, y, np.cross(x, y)], axis=-1))
    u[:, :, 2] *= np.sign(np.linalg.det(u @ vt))[:, None]  # or the result could be a reflection
    return Rotation.from_matrix(u @ vt)
