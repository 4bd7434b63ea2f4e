"""A training recipe: the files in configs/."""

from typing import Annotated, Any, Literal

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
)
from pydantic_core import PydanticCustomError

from embodia.checkpoints import Precision
from embodia.datasets.mix import DataSettings
from embodia.errors import InputError
from embodia.policies import PolicySettings, parse_settings
from embodia.schema import Schema


class OptimizerSettings(Schema):
    """AdamW. Steps are optimizer steps, whatever the accumulation and the number of ranks."""

    lr: PositiveFloat
    warmup_steps: NonNegativeInt = 0
    decay_steps: PositiveInt | None = None  # where the linear decay reaches 0; by default, the run's end
    betas: tuple[NonNegativeFloat, NonNegativeFloat] = (0.9, 0.99)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.05
    clip_norm: PositiveFloat = 1
    ema: bool = True

    @field_validator("betas")
    @classmethod
    def _below_one(cls, betas: tuple[float, float]) -> tuple[float, float]:
        if max(betas) >= 1:
            raise ValueError("both must be below 1")
        return betas


class Recipe(Schema):
    model: str
    policy: SerializeAsAny[PolicySettings] = Field({}, validate_default=True)
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings
    batch: PositiveInt  # windows in an optimizer step, over all ranks
    precision: Precision = "bfloat16"
    seed: NonNegativeInt = 0

    steps: PositiveInt
    save_every: PositiveInt = 1000
    save_untrained: bool = False
    held_out_windows: PositiveInt = 256  # of each data set, at each checkpoint

    micro_batch: Literal["auto"] | PositiveInt = "auto"  # windows in one pass of one rank
    shard: Literal["auto"] | Annotated[int, Field(ge=2)] = "auto"  # ranks that share a copy of the model
    recompute: Literal["auto", "none", "cheap", "all"] = "auto"
    memory_gib: PositiveFloat | None = None  # what a rank may use; by default, 90% of what is free
    sequence_parallel: PositiveInt = 1  # ranks that split each sample's tokens
    compress_gradients: bool = False  # to 8 bits, between nodes
    fp32_gradient_sums: bool = False  # between ranks; NVIDIA sums them in the run's precision
    compile: bool = True
    loader_threads: Literal["auto"] | PositiveInt = "auto"
    collective_timeout: PositiveFloat = 300  # seconds
    plan_card: str = "droid"  # the robot that `plan` assumes when it is given no data

    @field_validator("policy", mode="before")
    @classmethod
    def _by_type(cls, values: Any) -> Any:
        try:
            return parse_settings(values) if isinstance(values, dict) else values
        except InputError as error:  # as pydantic's own, it gets its file and line
            raise PydanticCustomError("unknown_key", "{hint}", {"key": "type", "hint": str(error)}) from error

    @field_validator("micro_batch", "shard", "loader_threads", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, check: Any, about: ValidationInfo) -> Any:
        try:
            return check(value)
        except ValidationError:
            least = 2 if about.field_name == "shard" else 1
            raise ValueError(f"give auto, or a whole number from {least} up") from None

    @property
    def compute_bytes(self) -> int:
        return 4 if self.precision == "float32" else 2

    @property
    def gradient_bytes(self) -> int:
        """The size of one value of a gradient while it is summed between ranks."""
        return 4 if self.fp32_gradient_sums else self.compute_bytes

    def essentials(self) -> dict[str, Any]:
        """The keys that a resumed run must keep. The rest decide only how far it goes, and how fast."""
        keys = {"model", "policy", "data", "optimizer", "batch", "precision", "seed"}
        return self.model_dump(mode="json", include=keys, exclude={"policy": set(self.policy.SPEED_KEYS)})
