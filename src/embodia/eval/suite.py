"""A suite: the files in eval/."""

from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, ValidationInfo, field_validator

from embodia.platform import plugins
from embodia.schema import Schema

_TO_FRESH_SEEDS = 500_000


class Suite(Schema):
    tasks: tuple[str, ...] = Field(min_length=1)  # each SIMULATOR:TASK
    variations: tuple[str, ...] = ()  # by default, the one that changes nothing
    episodes: int = Field(50, ge=1, le=100_000)  # of each task and variation, for each checkpoint
    seed: int = Field(1_000_000, ge=0, lt=2**31)  # of the first episode; `record` counts up from 0
    videos: NonNegativeInt = 1  # of successes, and of failures, for each task in the report
    timeout: PositiveFloat = 120  # seconds for one step or picture, after which a simulator counts as hung
    simulator: dict[str, Any] = Field(default_factory=dict)  # its own options
    ALWAYS_STORED = ("variations", "episodes", "seed", "videos", "timeout", "simulator")

    @field_validator("tasks", "variations")
    @classmethod
    def _once_each(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names))

    @field_validator("simulator")
    @classmethod
    def _known_options(cls, options: dict[str, Any], about: ValidationInfo) -> dict[str, Any]:
        """Here a mistake gets its file and line."""
        names = {task.partition(":")[0] for task in about.data.get("tasks", ())}
        for name in sorted(names & plugins.available("simulators").keys()) if options else ():
            if schema := getattr(plugins.load("simulators", name), "Options", None):
                schema.model_validate(options)
        return options

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.episodes)

    @property
    def fresh_seeds(self) -> range:
        """For the winner of a selection, which stays below them."""
        return range(self.seed + _TO_FRESH_SEEDS, self.seeds.stop + _TO_FRESH_SEEDS)
