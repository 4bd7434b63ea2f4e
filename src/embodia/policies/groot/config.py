"""This module defines the `policy` section of a recipe that trains GR00T N1.5."""

from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from embodia.datasets.windows import WindowShape
from embodia.policies import PolicySettings
from embodia.policies.groot.convention import Mode
from embodia.policies.groot.data_configs import DATA_CONFIGS, split_entry
from embodia.policies.toolkit import Augment

LONGEST_CHUNK = 1024  # the rows of the published model's position embedding


def _check_entry(entry: str) -> str:
    mode = split_entry(entry)[1]
    if mode not in get_args(Mode):
        raise ValueError(f"{mode} is no normalisation. Choose among {', '.join(get_args(Mode))}")
    return entry


def _check_data_config(name: str) -> str:
    if name not in DATA_CONFIGS:
        raise ValueError(
            f"{name} is not one of NVIDIA's data configs, which are {', '.join(DATA_CONFIGS)}. Describe "
            "your own with policy.cameras, policy.state and policy.action"
        )
    return name


Entries = tuple[Annotated[str, AfterValidator(_check_entry)], ...]  # each is KEY or KEY:NORMALISATION


class GrootConfig(PolicySettings):
    """These keys say how GR00T N1.5 sees a robot, which of its parts train, and how it acts."""

    type: str = "groot-n15"
    chunk: int = Field(16, gt=0, le=LONGEST_CHUNK)  # how many actions are predicted at once
    execute: PositiveInt | None = None  # how many of those are carried out; by default, all
    sampling_steps: int | None = Field(None, gt=0, le=1000)  # by default, the model's own number
    augment: Augment = False

    tune_visual: bool = False
    tune_llm: bool = False
    tune_projector: bool = True  # the encoders of the state and the action, and the action's decoder
    tune_diffusion_model: bool = True

    new_robot: bool = False  # whether to drop what the starting model knows of its robot's numbers
    embodiment_tag: Literal["new_embodiment", "gr1", "oxe_droid", "agibot_genie1"] | None = None
    data_config: Annotated[str, AfterValidator(_check_data_config)] | None = None
    # These three replace the lists of `data_config`, and are in the order in which the model takes them.
    cameras: tuple[str, ...] | None = Field(None, min_length=1)  # by the robot's names for them
    state: Entries | None = None
    action: Entries | None = Field(None, min_length=1)
    eagle: str | None = None  # a folder or a name on the hub, with the backbone's sizes and tokenizer

    ALWAYS_STORED = ("type",)
    INFERENCE_KEYS = ("execute", "sampling_steps")
    PRETRAINED_KEYS = ("embodiment_tag", "data_config", "cameras", "state", "action", "eagle")

    @model_validator(mode="after")
    def _check_execute(self) -> Self:
        if self.execute and self.execute > self.chunk:
            raise ValueError(f"`execute` is {self.execute}, and a chunk has only {self.chunk} actions")
        return self

    @property
    def window(self) -> WindowShape:
        return WindowShape(past=0, future=0, actions=self.chunk, padded=True)

    @property
    def tunes_backbone(self) -> bool:
        """Whether any part of the vision-language backbone trains."""
        return self.tune_visual or self.tune_llm
