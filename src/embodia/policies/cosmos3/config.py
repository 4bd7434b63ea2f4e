"""This module defines the `policy` section of a Cosmos3 recipe."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from embodia.datasets import limits
from embodia.datasets.windows import WindowShape
from embodia.policies import Exported, PolicySettings
from embodia.policies.augment_settings import Augment
from embodia.policies.chunks import RealTimeChunking
from embodia.schema import Schema

# A mode says what the model predicts: video and actions, video from actions, actions from video, or video.
Mode = Literal["policy", "forward_dynamics", "inverse_dynamics", "video"]
CanvasSide = Annotated[limits.Side, Field(multiple_of=16)]  # a canvas holds whole latents, of 16 pixels each

_LARGEST_LORA_RANK = 2**16

# These are the files of a diffusers folder that a policy reads.
MODEL_FILES = (
    "transformer/*.json",
    "transformer/*.safetensors",
    "vae/*.json",
    "vae/*.safetensors",
    "text_tokenizer/*",
    Exported.FILE,
)


class RobotSettings(Schema):
    """These settings say how the model sees one embodiment. What is left out follows from the data."""

    domain: NonNegativeInt | None = None  # which action heads it uses
    cameras: tuple[str, ...] | None = None  # in the order of the layout
    view_size: tuple[limits.Side, limits.Side] | None = None  # height and width of each camera's picture
    canvas: tuple[CanvasSide, CanvasSide] | None = None  # height and width
    framing: str | None = None  # the prompt's sentences on the layout
    prompt: Literal["json", "plain"] = "json"
    state_row: bool = True  # whether the present state precedes the actions, as a token of its own
    normalise: bool = True
    rot6d: bool | None = None  # whether rotations take the 6D representation
    relative_poses: bool | None = None  # whether poses are relative to the present one

    ALWAYS_STORED = (
        "domain",
        "cameras",
        "view_size",
        "canvas",
        "framing",
        "prompt",
        "state_row",
        "normalise",
        "rot6d",
        "relative_poses",
    )


class Cosmos3Config(PolicySettings):
    """These keys configure Cosmos3. The defaults are NVIDIA's, where its recipes agree."""

    type: str = "cosmos3"
    # A chunk is the actions of one prediction. A latent covers 4 frames.
    chunk: int = Field(16, gt=0, le=limits.LONGEST_WINDOW, multiple_of=4)
    pad_windows: bool = False
    robot: RobotSettings = RobotSettings()
    robots: dict[str, RobotSettings] = Field(default_factory=dict)  # in place of `robot`, by name

    modes: dict[Mode, PositiveFloat] = Field(
        {"policy": 1}, min_length=1
    )  # with their weights in the random choice
    augment: Augment = False
    prompt_dropout: float = Field(0.1, ge=0, le=1)
    action_lr_factor: PositiveFloat = 5
    reset_action_heads: bool | None = None  # by default, unless we trained the model
    lora_rank: int | None = Field(None, gt=0, le=_LARGEST_LORA_RANK)
    # If false, the actions and the present frame never attend to the future frames in the mode "policy".
    actions_see_future: bool = True
    max_delay: NonNegativeInt = 0  # trains real-time chunking, for answers that are up to so many steps late

    prompt_cache_gib: NonNegativeFloat = 8
    cache_latents: bool = True
    cache_pictures: bool = True
    SPEED_KEYS = ("prompt_cache_gib", "cache_latents", "cache_pictures")

    sampling_steps: int = Field(30, gt=0, le=limits.MOST_SAMPLING_STEPS)
    guidance: PositiveFloat = 1  # the scale of classifier-free guidance; 1 turns it off
    guide_above: NonNegativeInt = 0  # a timestep, from 0 to 1000
    execute: PositiveInt | None = None  # actions of each chunk; by default, all
    action_only: bool | None = None  # samples no future frames; by default, if the actions do not see them
    real_time_chunking: RealTimeChunking = "auto"
    INFERENCE_KEYS = (
        "sampling_steps",
        "guidance",
        "guide_above",
        "execute",
        "action_only",
        "real_time_chunking",
    )

    ALWAYS_STORED = (
        "type",
        "chunk",
        "pad_windows",
        "robot",
        "robots",
        "modes",
        "augment",
        "prompt_dropout",
        "action_lr_factor",
        "reset_action_heads",
        "lora_rank",
        "prompt_cache_gib",
        "cache_latents",
        "sampling_steps",
        "guidance",
        "guide_above",
        "execute",
    )

    @model_validator(mode="after")
    def _check_execute(self) -> Self:
        if self.execute and self.execute > self.chunk:
            raise ValueError(f"`execute` is {self.execute}, and a chunk has only {self.chunk} actions")
        return self

    @model_validator(mode="after")
    def _check_delay(self) -> Self:
        if self.max_delay >= self.chunk:
            raise ValueError(f"`max_delay` is {self.max_delay}. It must be below the chunk's {self.chunk}")
        if self.real_time_chunking == "trained" and not self.max_delay:
            raise ValueError(
                "`real_time_chunking` is trained, which needs a policy that was trained with a `max_delay`. "
                "Choose guided"
            )
        return self

    @property
    def window(self) -> WindowShape:
        return WindowShape(past=0, future=self.chunk, actions=self.chunk, padded=self.pad_windows)

    @property
    def reuses_latents(self) -> bool:
        """Whether latents are cached, which needs a window's pictures to be the same each time."""
        return self.cache_latents and not self.augment

    @property
    def samples_actions_only(self) -> bool:
        """Whether acting leaves out the tokens of the future frames."""
        return not self.actions_see_future if self.action_only is None else self.action_only

    def hides_future(self, mode: Mode) -> bool:
        """Tell whether the future frames are hidden from the actions. Inverse dynamics must read them."""
        return mode == "policy" and not self.actions_see_future

    def robot_called(self, *names: str) -> RobotSettings:
        """Return the settings under the first of `names` that `robots` has, or else `robot`."""
        return next((self.robots[name] for name in names if name in self.robots), self.robot)
