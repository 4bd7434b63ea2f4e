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
    """This value chooses RDT, the Robotics Diffusion Transformer."""
    # A model fixes these two. They are keys because windows are cut before the model is read.
    chunk: int = Field(64, gt=0, le=LONGEST_CHUNK)
    """How many actions are predicted at once. It must be the model's own number; `tiny` is built to it."""
    history: int = Field(2, gt=0, le=LONGEST_HISTORY)
    """How many frames of each camera the model sees, with the present one. It must be the model's own number;
    `tiny` is built to it."""

    cameras: tuple[str | None, ...] | None = None
    """The robot's names for the exterior camera, the right wrist's and the left wrist's, with `null` for one
    that it lacks. By default, each camera's `view` decides."""
    state_slots: dict[str, Slot | None] = Field(default_factory=dict)
    """The first of RDT's 128 slots for a part of the state, by the part's name. Its values go there without
    conversion, and `null` leaves the part out. Other parts are placed by their `meaning`."""
    action_slots: dict[str, Slot] = Field(default_factory=dict)
    """The first slot for a part of the action, as for `state_slots`. No action can be left out."""

    # A spec holds a reference in place of the name, or None for an encoder that lies in its base model.
    text_encoder: str | BaseModelRef | None = None
    """A T5, as a folder or a name on the hub. By default it is the starting model's, or else the authors'
    T5-v1.1-XXL."""
    vision_encoder: str | BaseModelRef | None = None
    """A SigLIP, as a folder or a name on the hub. By default it is the starting model's, or else the authors'
    SigLIP-so400m."""

    condition_dropout: float = Field(0.1, ge=0, lt=1)
    """The chance that training hides the instruction, the control rate, the state, the mask of slots or a
    picture. Each is drawn separately."""
    state_noise_db: float | None = Field(40, ge=0, le=200)
    """The signal-to-noise ratio of the states in training, in decibels. `null` adds no noise."""
    augment: Augment = False
    """Random crops and colour changes while training. `true` is NVIDIA's DROID setting, and the keys `crop`,
    `colour` and `camera_dropout` choose another."""

    execute: int | None = Field(None, gt=0)
    """How many actions of a chunk are carried out before the next is predicted. By default, all are. This is
    an inference setting."""
    sampling_steps: int | None = Field(None, gt=0, le=1000)
    """The steps of DPM-Solver for each chunk. By default it is the model's own number, which is 5 for the
    published ones. This is an inference setting."""

    ALWAYS_STORED = ("type",)
    INFERENCE_KEYS = ("execute", "sampling_steps")
    PRETRAINED_KEYS = ("cameras", "state_slots", "action_slots")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.execute and self.execute > self.chunk:
            raise ValueError(f"`execute` is {self.execute}, and a chunk has only {self.chunk} actions")
        return self

    @property
    def window(self) -> WindowShape:
        return WindowShape(past=self.history - 1, future=0, actions=self.chunk, padded=True)
