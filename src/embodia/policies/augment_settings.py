"""This module defines the key `policy.augment` of a recipe, which every kind of policy can take."""

from typing import Annotated, Any, Literal

from pydantic import Field, WrapValidator

from embodia.schema import Schema


class AugmentSettings(Schema):
    """These settings say how strongly pictures are augmented. The defaults change nothing."""

    crop: float = Field(1, gt=0, le=1)
    """The share of each side that a random crop keeps, before the picture is resized back."""

    colour: float = Field(0, ge=0, le=2)
    """The strength of colour jitter. 1 is NVIDIA's, which changes brightness by up to 30%, contrast by 40%,
    saturation by 50% and hue by 0.08 turns."""

    camera_dropout: float = Field(0, ge=0, lt=1)
    """The chance that a camera is black in a window. One camera always stays."""

    ALWAYS_STORED = ("crop", "colour", "camera_dropout")


NVIDIA_DROID = AugmentSettings(crop=0.95, colour=1)


def _parse_augment(value: Any, _: Any) -> AugmentSettings | Literal[False]:
    """Read `true` as NVIDIA's DROID recipe, and settings that change nothing as `false`."""
    if isinstance(value, bool):
        return NVIDIA_DROID if value else False
    if not isinstance(value, dict | AugmentSettings):
        raise ValueError(f"give true, false, or some of the keys {', '.join(AugmentSettings.model_fields)}")
    settings = AugmentSettings.model_validate(value)
    return False if settings == AugmentSettings() else settings


Augment = Annotated[
    AugmentSettings | Literal[False],
    WrapValidator(_parse_augment, json_schema_input_type=AugmentSettings | bool),
]
