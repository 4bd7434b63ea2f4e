"""A suite: the files in eval/."""

from pydantic import Field, NonNegativeInt, PositiveInt

from embodia.schema import Schema


class Suite(Schema):
    tasks: tuple[str, ...] = Field(min_length=1)  # each SIMULATOR:TASK
    episodes: PositiveInt = 50  # of each task, for each checkpoint
    seed: int = Field(1_000_000, ge=0, lt=2**31)  # of the first episode; `record` counts up from 0
    videos: NonNegativeInt = 2  # how many of the first episodes are filmed

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.episodes)
