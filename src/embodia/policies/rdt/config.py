"""This module defines the `policy` section of a recipe that trains RDT."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from embodia.datasets.windows import WindowShape
from embodia.policies import PolicySettings
from embodia.policies.base_model import BaseModelRef
from embodia.policies.rdt.architecture import LONGEST_CHUNK, LONGEST_HISTORY, SLOTS
from embodia.policies.toolkit import Augment

Slot = Annotated[int, Field(ge=0, lt=SLOTS)]


class RdtConfig(PolicySettings):
    """These keys configure RDT. The defaults are those of its authors' fine-tuning, but for `augment`."""

    type: str = "rdt"
    # A model fixes these two. They are keys because windows are cut before the model is read.
    chunk: int = Field(64, gt=0, le=LONGEST_CHUNK)  # actions that are predicted at once
    history: int = Field(2, gt=0, le=LONGEST_HISTORY)  # pictures of each camera, with the present one

    # These name the exterior, the right wrist's and the left wrist's camera. By default, their views decide.
    cameras: tuple[str | None, ...] | None = None
    # These give a part, by its name, the first slot for its values as they are. None leaves it out.
    state_slots: dict[str, Slot | None] = Field(default_factory=dict)
    action_slots: dict[str, Slot] = Field(default_factory=dict)

    # Each is a folder or a name on the hub. By default it is the starting model's, or else the authors'.
    # A spec holds a reference in place of the name, or None for an encoder that lies in its base model.
    text_encoder: str | BaseModelRef | None = None
    vision_encoder: str | BaseModelRef | None = None

    # This is the chance that training hides the instruction, the rate, the state, the mask or a picture.
    condition_dropout: float = Field(0.1, ge=0, lt=1)
    state_noise_db: float | None = Field(40, ge=0, le=200)  # the signal-to-noise ratio of states in training
    augment: Augment = False

    execute: int | None = Field(None, gt=0)  # how many actions of a chunk are carried out; by default, all
    sampling_steps: int | None = Field(None, gt=0, le=1000)  # by default, the model's

    ALWAYS_STORED = ("type",)
    INFERENCE_KEYS = ("execute", "sampling_steps")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.execute and self.execute > self.chunk:
            raise ValueError(f"`execute` is {self.execute}, and a chunk has only {self.chunk} actions")
        return self

    @property
    def window(self) -> WindowShape:
        return WindowShape(past=self.history - 1, future=0, actions=self.chunk, padded=True)
