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
    """This value chooses GR00T N1.5. For N1.7, use LeRobot's policy `groot`."""
    chunk: int = Field(16, gt=0, le=LONGEST_CHUNK)
    """How many actions are predicted at once. A model from LeRobot must keep its own number."""
    execute: PositiveInt | None = None
    """How many actions of a chunk are carried out before the next is predicted. By default, all are. This is
    an inference setting."""
    sampling_steps: int | None = Field(None, gt=0, le=1000)
    """The sampler's steps for each chunk. By default it is the model's own number. This is an inference
    setting."""
    augment: Augment = False
    """Random crops and colour changes while training. `true` is NVIDIA's setting, and the keys `crop`,
    `colour` and `camera_dropout` choose another."""

    tune_visual: bool = False
    """Whether the backbone's vision encoder trains."""
    tune_llm: bool = False
    """Whether the backbone's language model trains."""
    tune_projector: bool = True
    """Whether the robot's own layers train: the encoders of the state and the action, and the action's
    decoder."""
    tune_diffusion_model: bool = True
    """Whether the transformer that denoises the actions trains."""

    new_robot: bool = False
    """Whether to drop the starting model's statistics and measure the data's, as for a robot that it has
    never seen."""
    embodiment_tag: Literal["new_embodiment", "gr1", "oxe_droid", "agibot_genie1"] | None = None
    """NVIDIA's name for the robot, which chooses the model's statistics and the robot's own layers. By
    default it is the checkpoint's only tag, or else `new_embodiment` in training."""
    data_config: Annotated[str, AfterValidator(_check_data_config)] | None = None
    """The data config that a checkpoint from Isaac-GR00T was trained with, such as `so100_dualcam`. Such a
    checkpoint does not record it, so it needs either this key or `cameras`, `state` and `action`."""
    cameras: tuple[str, ...] | None = Field(None, min_length=1)
    """The robot's names for its cameras, in the order in which the model takes them. They replace the data
    config's list."""
    state: Entries | None = None
    """The keys of the state, in the model's order, in place of the data config's. Each is `KEY` or
    `KEY:NORMALISATION`, with one of `min_max` (the default), `mean_std`, `q99`, `binary`, `sin_cos`,
    `rotation_6d`, `axis_angle` and `none`."""
    action: Entries | None = Field(None, min_length=1)
    """The keys of the action, in the same form as `state`, but without `sin_cos`."""
    eagle: str | None = None
    """A folder or a name on the hub with the backbone's sizes and tokenizer. By default it is what LeRobot's
    configuration names, or else `lerobot/eagle2hg-processor-groot-n1p5`."""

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
