"""This module defines the keys of a planner's `policy` section."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from embodia.datasets.windows import WindowShape
from embodia.embodiment import Embodiment
from embodia.errors import InputError, unknown_name
from embodia.policies.planner_types import PLANNER, PlannerSettings


class VlmConfig(PlannerSettings):
    """These settings say what a vision-language model sees, and which of its tensors train."""

    type: str = PLANNER
    """With `planner`, the recipe trains a vision-language model that names subtasks and gives no actions."""
    cameras: tuple[str, ...] | None = Field(None, min_length=1)
    """The planner sees these cameras, in this order. By default it sees all of the data's."""
    picture_size: int | None = Field(None, ge=16, le=8192)
    """SmolVLM gets each picture as one square with a side of this many pixels, and Qwen's models and Cosmos3
    get at most that square's area. Other models keep their own size, but no longer cut a picture into tiles.
    By default the model's own files decide."""
    lora_rank: int | None = Field(None, gt=0, le=65536)
    """LoRA of this rank trains the linear layers in the language model's blocks, with an alpha of twice the
    rank, and experts stay frozen. With `null`, the language model's own weights train."""
    layers: PositiveInt | None = None
    """Only this many of the language model's last blocks train, which shortens the backward pass. By default
    all do."""
    train_vision: bool = False
    """If true, the vision encoder and its projector train too, with LoRA if `lora_rank` is set."""
    feature_cache_gib: NonNegativeFloat = 2
    """Each rank keeps this many GiB of a frozen vision encoder's output in host memory, so that a picture
    that comes again is not encoded again."""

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
