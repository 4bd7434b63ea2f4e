"""This module defines the key `policy.augment` of a recipe, which every kind of policy can take."""

from typing import Annotated, Any, Literal

from pydantic import Field, WrapValidator

from embodia.schema import Schema


class AugmentSettings(Schema):
    """These settings say how strongly pictures are augmented. The defaults change nothing."""

    crop: float = Field(1, gt=0, le=1)  # the share of each side that is kept
    colour: float = Field(0, ge=0, le=2)  # as a multiple of NVIDIA's jitter
    camera_dropout: float = Field(0, ge=0, lt=1)  # the chance that a camera is black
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


Augment = Annotated[AugmentSettings | Literal[False], WrapValidator(_parse_augment)]
