"""This module defines the keys of an evaluation suite, such as the files in eval/."""

from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, ValidationInfo, field_validator

from embodia.platform import plugins
from embodia.schema import Schema

_FRESH_SEED_OFFSET = 500_000


class Suite(Schema):
    """A suite lists the simulated tasks, variations and seeds on which policies are scored."""

    tasks: tuple[str, ...] = Field(min_length=1)
    """The tasks to run, each as `SIMULATOR:TASK`, such as `maniskill:PushCube-v1`."""
    variations: tuple[str, ...] = ()
    """The conditions under which each task runs, such as `nominal`, `camera` or `latency_200ms`. With none,
    it runs under the simulator's first variation, which changes nothing."""
    episodes: int = Field(50, ge=1, le=100_000)
    """How many episodes each checkpoint runs in each task and variation."""
    seed: int = Field(1_000_000, ge=0, lt=2**31)
    """The seed of the first episode, from which the others count up. `record` counts up from 0, so the
    default gives scenes that no demonstration had. A pipeline refuses seeds that overlap its recordings'."""
    videos: NonNegativeInt = 1
    """How many successes of each task the report shows as videos, and as many failures. It shows the best
    checkpoint in every variation, and the next two in the first."""
    timeout: PositiveFloat = 120
    """The seconds that one reset, step or picture may take, after which the simulator counts as hung and is
    started again."""
    simulator: dict[str, Any] = Field(default_factory=dict)
    """The simulator's own options. Every task of the suite gets the same ones."""
    end_at_success: bool = False
    """Ends each episode at its first success. That saves steps, but success at the last step is then
    unknown."""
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
