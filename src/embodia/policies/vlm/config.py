"""This module defines the keys of a planner's `policy` section."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from embodia.datasets.windows import WindowShape
from embodia.embodiment import Embodiment
from embodia.errors import InputError, unknown_name
from embodia.policies.planner_types import PLANNER, PlannerSettings


class VlmConfig(PlannerSettings):
    """These settings say what a vision-language model sees, and which of its tensors train."""

    type: str = PLANNER
    cameras: tuple[str, ...] | None = Field(None, min_length=1)  # by default, all of the data's
    picture_size: int | None = Field(None, ge=16, le=8192)  # a side; by default, as the model's files say
    lora_rank: int | None = Field(None, gt=0, le=65536)  # None trains the tensors themselves
    layers: PositiveInt | None = None  # only so many of the language model's last layers train
    train_vision: bool = False  # whether the vision encoder and its projector train too
    feature_cache_gib: NonNegativeFloat = 2  # of host memory for each rank, for a frozen encoder's output

    ALWAYS_STORED = ("type",)
    SPEED_KEYS = ("feature_cache_gib",)

    @property
    def window(self) -> WindowShape:
        return WindowShape(past=0, future=0, actions=1, padded=True)

    def seen_by(self, embodiment: Embodiment) -> Embodiment:
        by_name = {camera.name: camera for camera in embodiment.cameras}
        if not by_name:
            raise InputError(f"A planner needs pictures, and the data of {embodiment.robot} has no camera.")
        for name in self.cameras or ():
            if name not in by_name:
                raise unknown_name("camera", name, by_name)
        cameras = tuple(by_name[name] for name in self.cameras or by_name)
        return embodiment.model_copy(update={"cameras": cameras})
