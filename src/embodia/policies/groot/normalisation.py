"""This module turns a robot's states and actions into the model's numbers, and back.

The formulas are the original trainers', also for a column that never varied.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from embodia.policies.groot.convention import Quantity

# These are the statistics that each mode reads.
NEEDED_STATISTICS = {"min_max": ("min", "max"), "q99": ("q01", "q99"), "mean_std": ("mean", "std")}
# NVIDIA's Euler angles turn about moving axes, which SciPy writes in capitals.
EULER_AXES = {
    f"euler_angles_{order}": order.translate(str.maketrans("rpy", "XYZ"))
    for order in ("rpy", "ryp", "pry", "pyr", "yrp", "ypr")
}
ROTATION_SIZES = dict.fromkeys(EULER_AXES, 3) | {"axis_angle": 3, "quaternion": 4, "rotation_6d": 6}
_BINARY_THRESHOLD = 0.5


def normalise(quantities: Sequence[Quantity], rows: np.ndarray, padded_size: int) -> np.ndarray:
    """Map the robot's [rows, width] to the model's float32 [rows, padded_size], which ends in zeros."""
    result = np.zeros((len(rows), padded_size), np.float32)
    start = 0
    for quantity in quantities:
        stop = start + quantity.normalised_size
        result[:, start:stop] = _normalised(quantity, rows[:, quantity.columns].astype(float))
        start = stop
    return result


def restore(quantities: Sequence[Quantity], rows: np.ndarray) -> np.ndarray:
    """Undo `normalise`, for quantities that cover the robot's vector."""
    result = np.empty((len(rows), sum(quantity.size for quantity in quantities)), np.float32)
    start = 0
    for quantity in quantities:
        stop = start + quantity.normalised_size
        result[:, quantity.columns] = _restored(quantity, rows[:, start:stop].astype(float))
        start = stop
    return result


def _statistics(quantity: Quantity) -> np.ndarray:
    return np.array([quantity.statistics[name] for name in NEEDED_STATISTICS[quantity.mode]])


def _normalised(quantity: Quantity, values: np.ndarray) -> np.ndarray:
    match quantity.mode:
        case "min_max":
            low, high = _statistics(quantity)
            return np.divide(2 * values - low - high, high - low, np.zeros_like(values), where=low != high)
        case "q99":
            low, high = _statistics(quantity)
            return np.divide(2 * values - low - high, high - low, values, where=low != high).clip(-1, 1)
        case "mean_std":
            mean, std = _statistics(quantity)
            return np.divide(values - mean, std, values, where=std != 0)
        case "binary":
            return values > _BINARY_THRESHOLD
        case "sin_cos":
            return np.concatenate([np.sin(values), np.cos(values)], axis=1)
        case "rotation_6d" | "axis_angle":
            return _converted(values, str(quantity.rotation), quantity.mode)
    return values


def _restored(quantity: Quantity, values: np.ndarray) -> np.ndarray:
    match quantity.mode:
        case "min_max" | "q99":
            low, high = _statistics(quantity)
            return (values + 1) / 2 * (high - low) + low
        case "mean_std":
            mean, std = _statistics(quantity)
            return values * std + mean
        case "binary":
            return values > _BINARY_THRESHOLD
        case "rotation_6d" | "axis_angle":
            return _converted(values, quantity.mode, str(quantity.rotation))
    return values


def _converted(values: np.ndarray, source: str, target: str) -> np.ndarray:
    """Convert [rows, size] between NVIDIA's forms of rotations. Its `rotation_6d` is two matrix rows."""
    if source == target:
        return values
    rotations = _as_rotations(values, source)
    if target == "rotation_6d":
        return rotations.as_matrix()[:, :2].reshape(-1, 6)
    if target == "quaternion":
        return rotations.as_quat(canonical=True, scalar_first=True)
    if target == "axis_angle":
        return rotations.as_rotvec()
    return rotations.as_euler(EULER_AXES[target], suppress_warnings=True)


def _as_rotations(values: np.ndarray, form: str) -> Rotation:
    if form == "rotation_6d":
        first = values[:, :3] / np.linalg.norm(values[:, :3], axis=1, keepdims=True)
        third = np.cross(first, values[:, 3:])
        third /= np.linalg.norm(third, axis=1, keepdims=True)
        return Rotation.from_matrix(np.stack([first, np.cross(third, first), third], axis=1))
    if form == "quaternion":
        return Rotation.from_quat(values, scalar_first=True)
    if form == "axis_angle":
        return Rotation.from_rotvec(values)
    return Rotation.from_euler(EULER_AXES[form], values)
