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
    """The peak learning rate. It rises linearly from 0 during the warm-up, and then falls linearly to 0."""

    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises to its peak."""

    decay_steps: PositiveInt | None = None
    """The step at which the learning rate reaches 0. By default, that is the run's last step. Set it if you
    may extend the run later, because more `steps` would otherwise raise the rate again."""

    betas: tuple[NonNegativeFloat, NonNegativeFloat] = (0.9, 0.99)
    """The decay rates of AdamW's two moments. Both must be below 1."""

    eps: PositiveFloat = 1e-8
    """The small number that AdamW adds to its denominator."""

    weight_decay: NonNegativeFloat = 0.05
    """AdamW's weight decay, which applies to every trained tensor."""

    clip_norm: PositiveFloat = 1
    """The largest norm of the whole gradient. A larger gradient is scaled down to it."""

    ema: bool = True
    """Whether to keep an exponential moving average of the weights, with NVIDIA's schedule. If there is one,
    checkpoints act and export with it."""

    ALWAYS_STORED = ("warmup_steps", "decay_steps", "betas", "eps", "weight_decay", "clip_norm", "ema")

    @field_validator("betas")
    @classmethod
    def _below_one(cls, betas: tuple[float, float]) -> tuple[float, float]:
        if max(betas) >= 1:
            raise ValueError("both must be below 1")
        return betas


class Recipe(Schema):
    """A recipe says what to train and how.

    A resumed run must keep the keys from `model` to `seed`, apart from the policy's caches and inference
    settings. The later keys decide how far a run goes, and how fast.
    """

    model: str
    """The model to start from: a folder, a name on the Hugging Face hub, a checkpoint, or a run (for its last
    checkpoint). `tiny` and `tiny-trained-vae` make a small Cosmos3 with random weights in `RUN/base`, and
    `new` makes one of LeRobot's policies there. `--model` sets this key."""

    policy: SerializeAsAny[PolicySettings] = Field({}, validate_default=True)
    """The kind of policy to train, and its own keys. Without a `type`, it is Cosmos3."""

    objective: SerializeAsAny[ObjectiveSettings] = ImitationSettings()
    """What training minimises. The default, imitation, has no keys of its own."""

    data: DataSettings = DataSettings()
    """Which episodes are trained on, and how several data sets are mixed."""

    optimizer: OptimizerSettings
    """The settings of AdamW and of its learning rate."""

    batch: int = Field(gt=0, le=_LARGEST_BATCH)
    """The number of windows in an optimizer step, over all ranks. A window is one training sample: the
    pictures and the state at a frame, with the actions that follow."""

    precision: Precision = "bfloat16"
    """The precision in which the model computes. Master weights, the optimizer's state, and Cosmos3's
    positions and time embedder are always in fp32."""

    seed: int = Field(0, ge=0, le=_LARGEST_SEED)
    """The random seed of the samples' order, of their noise, and of tensors that start afresh."""

    steps: PositiveInt
    """The number of optimizer steps. A larger number continues a finished run. `--steps` sets this key."""

    save_every: PositiveInt = 1000
    """The number of steps between checkpoints. The last step is always saved. `--save-every` sets this
    key."""

    save_untrained: bool = False
    """Whether to save a checkpoint of step 0 as well, so that an evaluation can show what training added."""

    held_out_windows: PositiveInt = 256
    """The number of windows of each data set's held-out episodes that are scored after the first step and at
    each checkpoint."""

    micro_batch: Literal["auto"] | PositiveInt = "auto"
    """The number of windows in one forward pass of one rank. Gradients are accumulated, so this changes the
    memory and the speed, and not the result. `auto` follows the plan."""

    shard: Literal["auto"] | Annotated[int, Field(ge=2)] = "auto"
    """The number of ranks that share one copy of the model. With fewer than all ranks, the others hold
    replicas (HSDP). `auto` follows the plan, which shards over whole nodes."""

    recompute: Literal["auto", "none", "cheap", "all"] = "auto"
    """Which activations the backward pass computes again, to save memory. `cheap` keeps only the results of
    matrix products and attention, and `all` keeps only each block's input. `auto` recomputes as few blocks as
    the memory allows, and their cheap operations first."""

    memory_gib: PositiveFloat | None = None
    """The memory, in GiB, that the plan may give to each rank. By default, that is 90% of what is free when
    training starts."""

    sequence_parallel: PositiveInt = 1
    """The number of neighbouring ranks that split each sample's tokens between them. Raise it for clips that
    are too long for one GPU, and keep it within a node."""

    expert_parallel: bool = True
    """Whether a planner that is a mixture of experts has its experts spread over the ranks, so that their
    weights never travel. This applies only if `shard` divides the number of experts, and does not change the
    result."""

    compress_gradients: bool = False
    """Whether gradients travel between nodes as 8-bit integers. This saves traffic, and adds unbiased noise
    to the gradients."""

    fp32_gradient_sums: bool = False
    """Whether ranks sum their gradients in fp32, which doubles the gradients' traffic in bf16. By default
    they sum them in the run's `precision`, as NVIDIA's trainer does."""

    compile: bool = True
    """Whether to use `torch.compile`. If compiling does not work on the machine, training warns and runs
    eagerly."""

    loader_threads: Literal["auto"] | Annotated[int, Field(gt=0, le=_MOST_LOADER_THREADS)] = "auto"
    """The number of threads that decode video for each rank. `auto` is the rank's share of the machine's
    cores less one, from 2 to 32. About 128 decoded windows wait in host memory, or `data.windows_per_span`
    for each thread if that is more."""

    collective_timeout: float = Field(300, gt=0, le=_LONGEST_TIMEOUT)
    """The seconds after which a collective counts as hung, and the ranks start again. Until the first step
    and while saving, they wait at least twenty minutes."""

    plan_card: str = "droid"
    """The card of the robot that `embodia plan` assumes when it is given no data."""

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
