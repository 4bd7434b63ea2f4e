"""This module lists the data configs that Isaac-GR00T and its examples name.

A data config chooses the keys that the model takes, their order and their normalisation. A checkpoint does
not record which one it was trained with.
"""

from typing import NamedTuple


class DataConfig(NamedTuple):
    """A data config has three lists of keys. A state's or an action's is KEY or KEY:NORMALISATION."""

    video: tuple[str, ...]
    state: tuple[str, ...]
    action: tuple[str, ...]


def split_entry(entry: str) -> tuple[str, str]:
    """Return the key and the normalisation of KEY:NORMALISATION. A bare KEY has `min_max`."""
    key, _, mode = entry.partition(":")
    return key, mode or "min_max"


def _config(video: str, state: str, action: str) -> DataConfig:
    return DataConfig(tuple(video.split()), tuple(state.split()), tuple(action.split()))


def _each(keys: str, mode: str) -> str:
    return " ".join(f"{key}:{mode}" for key in keys.split())


def _both_arms(keys: str) -> str:
    return " ".join(f"{side}_{key}" for side in ("right", "left") for key in keys.split())


_ARMS = "left_arm right_arm left_hand right_hand"
_SO_ARM = "single_arm gripper"
_POSE = "x y z roll pitch yaw"
_STANDARDISED_POSE = _each(_POSE, "mean_std")
_GENIE = (
    "left_arm_joint_position right_arm_joint_position left_effector_position right_effector_position "
    "head_position waist_position"
)

DATA_CONFIGS = {
    "so100": _config("webcam", _SO_ARM, _SO_ARM),
    "so100_dualcam": _config("front wrist", _SO_ARM, _SO_ARM),
    "fourier_gr1_arms_only": _config("ego_view", _each(_ARMS, "sin_cos"), _ARMS),
    "fourier_gr1_arms_waist": _config("ego_view", _each(f"{_ARMS} waist", "sin_cos"), f"{_ARMS} waist"),
    "fourier_gr1_full_upper_body": _config("front_view", f"{_ARMS} waist neck", f"{_ARMS} waist neck"),
    "unitree_g1": _config("rs_view", _ARMS, _ARMS),
    "unitree_g1_full_body": _config("rs_view", f"left_leg right_leg waist {_ARMS}", _ARMS),
    "bimanual_panda_gripper": _config(
        "right_wrist_view left_wrist_view front_view",
        _both_arms("arm_eef_pos arm_eef_quat:rotation_6d gripper_qpos"),
        _both_arms("arm_eef_pos:none arm_eef_rot:none gripper_close:binary"),
    ),
    "bimanual_panda_hand": _config(
        "right_wrist_view left_wrist_view ego_view",
        _both_arms("arm_eef_pos arm_eef_quat:rotation_6d hand"),
        _both_arms("arm_eef_pos:none arm_eef_rot:none hand"),
    ),
    "single_panda_gripper": _config(
        "left_view right_view wrist_view",
        "end_effector_position_relative end_effector_rotation_relative:rotation_6d gripper_qpos "
        "base_position base_rotation:rotation_6d",
        "end_effector_position end_effector_rotation gripper_close:binary base_motion control_mode:binary",
    ),
    "oxe_droid": _config(
        "exterior_image_1 exterior_image_2 wrist_image",
        "eef_position eef_rotation:rotation_6d gripper_position",
        "eef_position_delta:none eef_rotation_delta:axis_angle gripper_position:binary",
    ),
    "agibot_genie1": _config("top_head hand_left hand_right", _GENIE, f"{_GENIE} robot_velocity"),
    "libero": _config("image wrist_image", f"{_POSE} gripper", f"{_POSE} gripper"),
    "libero_mean_std": _config("image wrist_image", f"{_POSE} gripper", f"{_STANDARDISED_POSE} gripper"),
    "fractal": _config("image", "x y z rx ry rz rw gripper", f"{_STANDARDISED_POSE} gripper"),
    "bridge": _config("image_0", f"{_POSE} pad gripper", f"{_POSE} gripper"),
}
