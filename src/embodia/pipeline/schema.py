"""The keys of a pipeline: the files in pipelines/."""

import re
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from embodia.errors import suggestion
from embodia.platform import gpu_models
from embodia.schema import Schema

_KEYS_OF_EACH_KIND = {
    "source": {"card", "set", "task", "limit"},
    "dataset": {"card", "set"},
    "record": {"episodes", "seed", "replay", "limit"},
}


class Data(Schema):
    source: str | None = None  # recordings to ingest
    dataset: str | None = None  # LeRobot v3, which trains where it lies
    record: str | None = None  # SIMULATOR:TASK
    weight: PositiveFloat | None = None

    card: str | None = None
    set: dict[str, Any] = Field(default_factory=dict)  # keys of the card
    task: str | None = None
    limit: PositiveInt | None = None

    episodes: PositiveInt | None = None
    seed: int = Field(0, ge=0, le=2**31)
    replay: str | None = None  # another data set, whose demonstrations take the expert's place

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(kinds := [kind for kind in _KEYS_OF_EACH_KIND if getattr(self, kind)]) != 1:
            raise ValueError("give one of `source` (recordings), `dataset` (LeRobot v3) and `record`")
        given = self.model_dump(exclude_defaults=True, exclude={"weight", *kinds})
        if stray := sorted(given.keys() - _KEYS_OF_EACH_KIND[kinds[0]]):
            raise ValueError(f"`{stray[0]}` does not go with `{kinds[0]}`. Remove it")
        if self.record and not (self.episodes or self.replay):
            raise ValueError("say how many `episodes` to record")
        if self.dataset and self.set and not self.card:
            raise ValueError("`set` changes a card, and there is no `card`")
        return self


class Train(Schema):
    recipe: str
    set: dict[str, Any] = Field(default_factory=dict)  # keys of the recipe
    workers: PositiveInt | None = None


class Eval(Schema):
    suite: tuple[str, ...] = Field(min_length=1)  # the first ranks
    set: dict[str, Any] = Field(default_factory=dict)  # keys of every suite
    select: bool = False
    workers: PositiveInt | None = None

    @field_validator("suite", mode="before")
    @classmethod
    def _one_or_several(cls, names: Any) -> Any:
        return names if isinstance(names, list | tuple) else [names]


class Export(Schema):
    to: str | None = None  # one of the policy's `LIBRARIES`; by default, the first
    embodiment: str | None = None
    ALWAYS_STORED = ("to", "embodiment")


class Cluster(Schema):
    nodes: PositiveInt
    gpus_per_node: PositiveInt
    gpu_memory: PositiveFloat = gpu_models.H100.memory  # GiB, for the plan


class Pipeline(Schema):
    data: dict[str, Data]
    train: Train
    eval: Eval | None = None
    export: Export | None = None
    cluster: Cluster | None = None

    @field_validator("data", mode="before")
    @classmethod
    def _by_name(cls, sets: Any) -> Any:
        if not isinstance(sets, dict) or not all(isinstance(one, dict) for one in sets.values()) or not sets:
            raise ValueError("give each data set under a name, as in `towels: {source: ./recordings}`")
        if odd := [name for name in sets if not re.fullmatch(r"\w[\w-]{0,39}", name)]:
            raise ValueError(
                f"'{odd[0]}' becomes part of a folder's name. Use up to 40 letters, digits and -"
            )
        return sets

    @field_validator("data")
    @classmethod
    def _fit_together(cls, sets: dict[str, Data]) -> dict[str, Data]:
        if 0 < len(without := [name for name in sets if sets[name].weight is None]) < len(sets):
            raise ValueError(f"{without[0]} has no `weight`. Give one to every data set, or to none")
        for number, (name, data) in enumerate(sets.items()):
            if data.replay and data.replay not in (above := list(sets)[:number]):
                hint = suggestion(data.replay, above)
                raise ValueError(f"{name} replays '{data.replay}', which is no data set above it. {hint}")
        return sets

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cluster and self.train.workers:
            raise ValueError("give either `train.workers` or `cluster`. The value null removes one")
        return self
