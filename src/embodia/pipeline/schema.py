"""This module defines the keys of a pipeline's YAML file. The built-in ones are in pipelines/."""

import re
from dataclasses import replace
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

    source: str | None = None
    """Recordings to ingest: a folder, a file or an address. A data set has exactly one of `source`,
    `dataset`, `record` and `augment`."""
    dataset: str | None = None
    """A LeRobot v3 data set, which trains where it lies, as for `train --data`."""
    record: str | None = None
    """A task in the form `SIMULATOR:TASK`, whose scripted expert is recorded and then ingested."""
    augment: str | None = None
    """The name of a data set above this one, which is copied with other pictures."""
    weight: PositiveFloat | None = None
    """How often this data set gives a sample, relative to the others. Give a weight to all data sets or to
    none. The weights replace the recipe's `data.weights`."""

    card: str | None = None
    """The card says what the streams of a `source` or a `dataset` mean. By default it is worked out from
    the files."""
    set: dict[str, Any] = Field(default_factory=dict)
    """These keys change the card of a `source` or a `dataset`, or the settings of the mode of `augment`."""
    task: str | None = None
    """This instruction is given to the episodes of a `source` that have none."""
    limit: PositiveInt | None = None
    """The limit keeps only this many of the first episodes of `source`, `record` or `augment`. By default,
    all are used."""

    episodes: PositiveInt | None = None
    """This is how many episodes `record` makes. It is required unless there is a `replay`."""
    seed: int = Field(0, ge=0, le=2**31)
    """The seed sets the first scene of `record`, or the new pictures of `augment`."""
    replay: str | None = None
    """This names a data set above this one, whose demonstrations `record` replays in place of the expert,
    as `record --from` does."""
    simulator: dict[str, Any] = Field(default_factory=dict)
    """These are the options of the simulator that `record` uses, as in a suite."""

    mode: str | None = None
    """The mode says how `augment` changes the pictures: `background` or `restyle`."""
    model: str | None = None
    """This is the model that `augment` uses: SAM 2 for `background`, or Cosmos3 for `restyle`."""
    copies: PositiveInt = 1
    """This is how many copies `augment` makes of each episode."""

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
    """The recipe's file, or the name of a built-in one. A list of recipes makes a run for each."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Keys of the recipe to change, as in `{steps: 8000}`. A list of values makes a run for each."""
    workers: PositiveInt | None = None
    """How many ranks train. By default there is one for each GPU. Give either this or `cluster`."""


class Reinforce(Schema):
    """The section `reinforce` lets the last checkpoint of training practise in the simulators of a suite."""

    recipe: str
    """A recipe for reinforcement learning, such as `tiny-ppo`."""
    suite: str
    """The suite in whose tasks the policy practises."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Keys of the recipe to change, and those of the suite as `suite.KEY`. A list of values makes a run for
    each."""
    workers: PositiveInt | None = None
    """How many ranks learn. By default they get half of the GPUs."""
    rollout_workers: NonNegativeInt | None = None
    """How many workers play episodes, as for `reinforce --rollout-workers`."""
    rollout_gpus: PositiveInt | None = None
    """How many GPUs play episodes. By default, all those that the ranks do not take."""


class Eval(Schema):
    """The section `eval` names the suites that score every checkpoint. Without one, held-out episodes do."""

    suite: _Names = Field((), min_length=1)
    """One suite, or a list of which the first decides the ranking. Without any, the checkpoints are ranked by
    their action error on held-out episodes."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Keys to change in every suite, inference settings as `policy.KEY`, and the planner's keys as
    `planner.KEY`. Without a suite, it takes `episodes`, `seed` and inference settings."""
    select: bool = False
    """Whether to drop weak checkpoints early and score the winner again on new seeds, as `eval --select`
    does. It needs a `suite`."""
    planner: str | None = None
    """A planner that gives the policy its subtasks, as for `eval --planner`. It needs a `suite`."""
    workers: PositiveInt | None = None
    """How many workers evaluate at once, as for `eval --workers`."""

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
    """The most held-out episodes to score, as for `eval --data --episodes`."""
    seed: int = Field(0, ge=0, le=2**31)
    """The seed of the policy's sampling noise."""


class Export(Schema):
    """The section `export` asks for the best checkpoint in another library's format."""

    to: str | None = None
    """The library to export for, such as `diffusers` or `lerobot`. By default it is the policy's own."""
    embodiment: str | None = None
    """The name of the data set whose robot is exported, if the policy has several and the library takes
    one."""
    ALWAYS_STORED = ("to", "embodiment")


class Cluster(Schema):
    """The section `cluster` describes the machines that train."""

    nodes: PositiveInt
    """How many machines train. The variable `RAY_ADDRESS` says where they are."""
    gpus_per_node: PositiveInt
    """How many GPUs each machine has."""
    gpu: str | None = Field(None, coerce_numbers_to_str=True)
    """The model of the GPUs, such as `a100` or `4090`, as for `plan --gpu`. The job's memory and time are
    estimated for it. By default it is an H100."""
    gpu_memory: PositiveFloat = gpu_models.H100.memory
    """The memory of each GPU in GiB, for the estimate. If you name a `gpu` and leave this out, that model's
    memory is used."""

    @property
    def gpu_model(self) -> gpu_models.GpuModel:
        """The GPU to plan for, with any memory that the user gave."""
        model = gpu_models.named(self.gpu) if self.gpu else gpu_models.H100
        return replace(model, memory=self.gpu_memory) if "gpu_memory" in self.model_fields_set else model

    @field_validator("gpu")
    @classmethod
    def _check_gpu(cls, name: str | None) -> str | None:
        if name and gpu_models.find(name) is None:
            known = ", ".join(model.name for model in gpu_models.MODELS)
            raise ValueError(
                f"there are no figures for '{name}'. Give `gpu_memory` instead, or one of {known}"
            )
        return name


class Pipeline(Schema):
    """A pipeline describes a whole job, from its data sets to an evaluated and exported policy."""

    data: dict[str, Data]
    """The data sets, each under a name of your choice. The recipe's `policy.robots` and the flag
    `--embodiment` know a data set by that name."""
    train: Train
    """How the policy is trained on those data sets."""
    reinforce: Reinforce | None = None
    """If it is given, the last checkpoint of training goes on to practise in a simulator. It needs an
    `eval.suite`."""
    eval: Eval | None = None
    """How the checkpoints are scored. Without it, they are ranked on held-out episodes."""
    export: Export | None = None
    """If it is given, the best checkpoint is exported; `export: {}` is enough. It needs `--out` on a disk."""
    cluster: Cluster | None = None
    """The machines that train, in place of `train.workers`. Without either, training takes every GPU of this
    machine, or of the Ray cluster at `RAY_ADDRESS`."""
    reuse: _Names = ()
    """The output folder of another job, or a list of them. A stage that is finished there with the same
    inputs is not run again."""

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
