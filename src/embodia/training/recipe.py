"""This module defines the keys of a training recipe, such as the files in configs/."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from embodia.datasets.mix import DataSettings
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform.config.dotted import remove
from embodia.platform.config.inputs import Inputs
from embodia.policies import PolicySettings, PolicySpec, Precision, parse_settings
from embodia.policies.planner_types import PLANNER
from embodia.policies.workload import Workload
from embodia.schema import Schema, keys_at_default, stable_dump
from embodia.training.objective import ImitationSettings, ObjectiveSettings, parse_objective
from embodia.training.planning_objective import PlanningSettings

_LARGEST_BATCH = 2**20
_MOST_LOADER_THREADS = 4096
_LARGEST_SEED = 2**64 - 1  # torch takes no more
_LONGEST_TIMEOUT = 1e12  # seconds; a timedelta holds little more


class OptimizerSettings(Schema):
    """These settings are the `optimizer` section of a recipe, which configures AdamW.

    Steps are optimizer steps, whatever the accumulation and the number of ranks.
    """

    lr: PositiveFloat
    warmup_steps: NonNegativeInt = 0
    decay_steps: PositiveInt | None = None  # where the linear decay reaches 0; by default, the run's end
    betas: tuple[NonNegativeFloat, NonNegativeFloat] = (0.9, 0.99)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.05
    clip_norm: PositiveFloat = 1
    ema: bool = True
    ALWAYS_STORED = ("warmup_steps", "decay_steps", "betas", "eps", "weight_decay", "clip_norm", "ema")

    @field_validator("betas")
    @classmethod
    def _below_one(cls, betas: tuple[float, float]) -> tuple[float, float]:
        if max(betas) >= 1:
            raise ValueError("both must be below 1")
        return betas


class Recipe(Schema):
    """A recipe says what to train and how. Its three groups of keys set the result, length and speed."""

    model: str
    policy: SerializeAsAny[PolicySettings] = Field({}, validate_default=True)
    objective: SerializeAsAny[ObjectiveSettings] = ImitationSettings()
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings
    batch: int = Field(gt=0, le=_LARGEST_BATCH)  # windows in an optimizer step, over all ranks
    precision: Precision = "bfloat16"
    seed: int = Field(0, ge=0, le=_LARGEST_SEED)

    steps: PositiveInt
    save_every: PositiveInt = 1000
    save_untrained: bool = False
    held_out_windows: PositiveInt = 256  # of each data set, at each checkpoint

    micro_batch: Literal["auto"] | PositiveInt = "auto"  # windows in one micro-batch of one rank
    shard: Literal["auto"] | Annotated[int, Field(ge=2)] = "auto"  # ranks that share a copy of the model
    recompute: Literal["auto", "none", "cheap", "all"] = "auto"
    memory_gib: PositiveFloat | None = None  # what a rank may use; by default, 90% of what is free
    sequence_parallel: PositiveInt = 1  # ranks that split each sample's tokens
    expert_parallel: bool = True  # ranks keep a share of a mixture's experts, and never gather the others
    compress_gradients: bool = False  # to 8 bits, between nodes
    fp32_gradient_sums: bool = False  # between ranks; NVIDIA sums them in the run's precision
    compile: bool = True
    loader_threads: Literal["auto"] | Annotated[int, Field(gt=0, le=_MOST_LOADER_THREADS)] = "auto"
    collective_timeout: float = Field(300, gt=0, le=_LONGEST_TIMEOUT)  # seconds
    plan_card: str = "droid"  # the robot that `plan` assumes when it is given no data

    ALWAYS_STORED = ("policy", "data", "precision", "seed")

    @field_validator("policy", "objective", mode="before")
    @classmethod
    def _parse_by_type(cls, values: Any, info: ValidationInfo) -> Any:
        """Validate a section with the plug-in that its `type` names."""
        parse = parse_settings if info.field_name == "policy" else parse_objective
        try:
            return parse(values) if isinstance(values, dict) else values
        except InputError as error:  # as one of pydantic's errors, it is shown with its file and line
            raise PydanticCustomError("unknown_key", "{hint}", {"key": "type", "hint": str(error)}) from error

    @field_validator("micro_batch", "shard", "loader_threads", mode="wrap")
    @classmethod
    def _auto_or_number(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        """Give one message for a bad value, where pydantic would give one for each side of the union."""
        try:
            return validate(value)
        except ValidationError:
            least = 2 if info.field_name == "shard" else 1
            most = f"to {_MOST_LOADER_THREADS}" if info.field_name == "loader_threads" else "up"
            raise ValueError(f"give auto, or a whole number from {least} {most}") from None

    @model_validator(mode="after")
    def _pair_planner_with_planning(self) -> Self:
        if self.trains_planner != isinstance(self.objective, PlanningSettings):
            raise ValueError("`policy.type: planner` and `objective.type: planning` go together. Give both")
        return self

    @property
    def trains_planner(self) -> bool:
        """Whether the recipe trains a planner, which names subtasks, and not a policy that gives actions."""
        return self.policy.type == PLANNER

    @property
    def compute_bytes(self) -> int:
        """The size of one value in the precision that the run computes in."""
        return 4 if self.precision == "float32" else 2

    @property
    def gradient_bytes(self) -> int:
        """The size of one value of a gradient while it is summed between ranks."""
        return 4 if self.fp32_gradient_sums else self.compute_bytes

    def saves_at(self, step: int) -> bool:
        """Tell whether a checkpoint is due after `step`."""
        return step % self.save_every == 0 or step == self.steps

    def essentials(self) -> Inputs:
        """Return the keys that a resumed run must keep. The rest decide how far it goes, and how fast."""
        essential = {"model", "policy", "objective", "data", "optimizer", "batch", "precision", "seed"}
        values = stable_dump(self, exclude=type(self).model_fields.keys() - essential)
        changeable = [f"policy.{key}" for key in (*self.policy.SPEED_KEYS, *self.policy.INFERENCE_KEYS)]
        for key in changeable:
            remove(values, key)
        # A plug-in may have gained keys since a run began, without having declared `ALWAYS_STORED`.
        optional = [f"policy.{key}" for key in keys_at_default(self.policy) if key != "type"]
        optional += [f"objective.{key}" for key in keys_at_default(self.objective) if key != "type"]
        return Inputs(values, ignored=changeable, optional=optional)

    def workload(self, model: str | PolicySpec, data: Sequence[Windows] | Embodiment) -> Workload:
        """Estimate what training costs, from a starting model and data sets or an embodiment."""
        import torch

        return self.policy.workload(model, data, getattr(torch, self.precision), self.compile)
