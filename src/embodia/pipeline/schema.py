"""This module defines the keys of a pipeline's YAML file. The built-in ones are in pipelines/."""

import re
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from embodia.errors import suggestion
from embodia.platform import gpu_models
from embodia.schema import Schema

# One of these keys says where a data set comes from, and decides which other keys it may have.
_KEYS_OF_EACH_KIND = {
    "source": {"card", "set", "task", "limit"},
    "dataset": {"card", "set"},
    "record": {"episodes", "seed", "replay", "limit", "simulator"},
    "augment": {"mode", "model", "copies", "seed", "limit", "set"},
}
_DATASET_NAME = re.compile(r"\w[\w-]{0,39}")


def _as_list(names: Any) -> Any:
    return names if isinstance(names, list | tuple) else [names]


_Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]  # a single name may stand for a list


class Data(Schema):
    """An entry under `data` says where one data set comes from, and how much it weighs in the mix."""

    source: str | None = None  # recordings to ingest
    dataset: str | None = None  # LeRobot v3, which trains where it lies
    record: str | None = None  # SIMULATOR:TASK
    augment: str | None = None  # another data set, which is copied with other pictures
    weight: PositiveFloat | None = None

    card: str | None = None
    set: dict[str, Any] = Field(default_factory=dict)  # keys of the card, or of `augment --set`
    task: str | None = None
    limit: PositiveInt | None = None

    episodes: PositiveInt | None = None
    seed: int = Field(0, ge=0, le=2**31)
    replay: str | None = None  # another data set, whose demonstrations take the expert's place
    simulator: dict[str, Any] = Field(default_factory=dict)  # the simulator's own options, as in a suite

    mode: str | None = None
    model: str | None = None
    copies: PositiveInt = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        kinds = [kind for kind in _KEYS_OF_EACH_KIND if getattr(self, kind)]
        if len(kinds) != 1:
            raise ValueError(
                "give one of `source` (recordings), `dataset` (LeRobot v3), `record` and `augment`"
            )
        kind = kinds[0]
        given = self.model_dump(exclude_defaults=True, exclude={"weight", kind})
        stray = sorted(given.keys() - _KEYS_OF_EACH_KIND[kind])
        if stray:
            raise ValueError(f"`{stray[0]}` does not go with `{kind}`. Remove it")
        if self.record and not (self.episodes or self.replay):
            raise ValueError("say how many `episodes` to record")
        if self.augment and not self.mode:
            raise ValueError("say in which `mode` to augment")
        if self.dataset and self.set and not self.card:
            raise ValueError("`set` changes a card, and there is no `card`")
        return self


class Train(Schema):
    """The section `train` names the recipe, and changes keys of it."""

    recipe: str
    set: dict[str, Any] = Field(default_factory=dict)  # keys of the recipe
    workers: PositiveInt | None = None


class Reinforce(Schema):
    """The section `reinforce` lets the last checkpoint of training practise in the simulators of a suite."""

    recipe: str
    suite: str
    set: dict[str, Any] = Field(default_factory=dict)  # keys of the recipe, and `suite.KEY` ones
    workers: PositiveInt | None = None
    rollout_workers: NonNegativeInt | None = None
    rollout_gpus: PositiveInt | None = None


class Eval(Schema):
    """The section `eval` names the suites that score every checkpoint. Without one, held-out episodes do."""

    suite: _Names = Field((), min_length=1)  # the first decides the ranking
    set: dict[str, Any] = Field(default_factory=dict)  # keys of every suite, or else `HeldOutKeys`
    select: bool = False
    planner: str | None = None  # as --planner. Its settings are `planner.KEY` under `set`
    workers: PositiveInt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.select and not self.suite:
            raise ValueError("`select` needs a `suite`. Name one, or remove `select`")
        if self.planner and not self.suite:
            raise ValueError("`planner` needs a `suite`. Name one, or remove `planner`")
        return self


class HeldOutKeys(Schema):
    """These are the keys under `eval.set` of a job without a suite, beside the inference settings."""

    episodes: PositiveInt | None = None
    seed: int = Field(0, ge=0, le=2**31)


class Export(Schema):
    """The section `export` asks for the best checkpoint in another library's format."""

    to: str | None = None  # one of the policy's `LIBRARIES`; by default, the first
    embodiment: str | None = None
    ALWAYS_STORED = ("to", "embodiment")


class Cluster(Schema):
    """The section `cluster` describes the machines that train."""

    nodes: PositiveInt
    gpus_per_node: PositiveInt
    gpu_memory: PositiveFloat = gpu_models.H100.memory  # GiB, for the plan


class Pipeline(Schema):
    """A pipeline describes a whole job, from its data sets to an evaluated and exported policy."""

    data: dict[str, Data]
    train: Train
    reinforce: Reinforce | None = None
    eval: Eval | None = None
    export: Export | None = None
    cluster: Cluster | None = None
    reuse: _Names = ()  # the outputs of other jobs, whose finished stages need not run again

    @property
    def suites(self) -> tuple[str, ...]:
        """The suites to evaluate in. A job without any is ranked on held-out episodes."""
        return self.eval.suite if self.eval else ()

    @field_validator("data", mode="before")
    @classmethod
    def _check_names(cls, datasets: Any) -> Any:
        is_by_name = isinstance(datasets, dict) and all(isinstance(data, dict) for data in datasets.values())
        if not is_by_name or not datasets:
            raise ValueError("give each data set under a name, as in `towels: {source: ./recordings}`")
        unusable = [name for name in datasets if not _DATASET_NAME.fullmatch(name)]
        if unusable:
            raise ValueError(
                f"'{unusable[0]}' becomes part of a folder's name. Use up to 40 letters, digits and -"
            )
        return datasets

    @field_validator("data")
    @classmethod
    def _check_weights_and_replays(cls, datasets: dict[str, Data]) -> dict[str, Data]:
        unweighted = [name for name, data in datasets.items() if data.weight is None]
        if 0 < len(unweighted) < len(datasets):
            raise ValueError(f"{unweighted[0]} has no `weight`. Give one to every data set, or to none")
        names_above: list[str] = []
        for name, data in datasets.items():
            for verb, other in (("replays", data.replay), ("augments", data.augment)):
                if other and other not in names_above:
                    hint = suggestion(other, names_above)
                    raise ValueError(f"{name} {verb} '{other}', which is no data set above it. {hint}")
            names_above.append(name)
        return datasets

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cluster and self.train.workers:
            raise ValueError("give either `train.workers` or `cluster`. The value null removes one")
        if self.reinforce and not self.suites:
            raise ValueError(
                "`reinforce` needs an `eval.suite`, in which the policy is compared before and after. "
                "Name one, such as that of `reinforce.suite`"
            )
        return self
