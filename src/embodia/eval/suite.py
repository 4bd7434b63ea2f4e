"""This module defines the keys of an evaluation suite, such as the files in eval/."""

from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, ValidationInfo, field_validator

from embodia.platform import plugins
from embodia.schema import Schema

_FRESH_SEED_OFFSET = 500_000


class Suite(Schema):
    """A suite lists the simulated tasks, variations and seeds on which policies are scored."""

    tasks: tuple[str, ...] = Field(min_length=1)  # each SIMULATOR:TASK
    variations: tuple[str, ...] = ()  # by default, the one that changes nothing
    episodes: int = Field(50, ge=1, le=100_000)  # of each task and variation, for each checkpoint
    seed: int = Field(1_000_000, ge=0, lt=2**31)  # of the first episode; `record` counts up from 0
    videos: NonNegativeInt = 1  # of successes, and of failures, for each task in the report
    timeout: PositiveFloat = 120  # seconds for one step or picture, after which a simulator counts as hung
    simulator: dict[str, Any] = Field(default_factory=dict)  # the simulator's own options
    end_at_success: bool = False  # it saves steps, and leaves success at the last step unknown
    ALWAYS_STORED = ("variations", "episodes", "seed", "videos", "timeout", "simulator")

    @field_validator("tasks", "variations")
    @classmethod
    def _without_repeats(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names))

    @field_validator("simulator")
    @classmethod
    def _known_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """Validate the simulators' options already here, so that a mistake gets its file and line."""
        if not options:
            return options
        names = {task.partition(":")[0] for task in info.data.get("tasks", ())}
        for name in sorted(names & plugins.available("simulators").keys()):
            schema = getattr(plugins.load("simulators", name), "Options", None)
            if schema:
                schema.model_validate(options)
        return options

    @property
    def seeds(self) -> range:
        """The seeds of the episodes, which are the same in each task and variation."""
        return range(self.seed, self.seed + self.episodes)

    @property
    def fresh_seeds(self) -> range:
        """The seeds on which the winner of a selection is scored. The selection itself stays below them."""
        return range(self.seed + _FRESH_SEED_OFFSET, self.seeds.stop + _FRESH_SEED_OFFSET)
