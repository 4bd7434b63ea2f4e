"""This module holds the train stage, which checks a job, settles what its ranks are told, and starts them."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from embodia import checkpoints
from embodia.checkpoints import Checkpoint, resuming
from embodia.checkpoints.policy_ref import PlannedPolicy
from embodia.checkpoints.resolve import checkpoint_behind, starting_point
from embodia.datasets import limits
from embodia.datasets.card import load_card
from embodia.datasets.dataset import Dataset
from embodia.datasets.held_out import Split, split_for
from embodia.datasets.mix import Mix, split
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.lineage import records, splits
from embodia.platform import cluster, progress
from embodia.platform.config import settings
from embodia.platform.config.inputs import Inputs
from embodia.platform.storage.files import location
from embodia.platform.storage.output import claim
from embodia.policies import PolicySpec, inference
from embodia.policies.lineage import DataRecord, Training
from embodia.policies.workload import Workload
from embodia.stages.protocol import StageResult
from embodia.stages.train import data as run_data
from embodia.stages.train import subtasks
from embodia.stages.train.runs import is_finished, launch_tracked, ranks_asked_for, summary
from embodia.training.estimate import layouts
from embodia.training.job import TrainJob
from embodia.training.recipe import Recipe

if TYPE_CHECKING:
    from embodia.stages.train.launching import Launch


@dataclass
class Train:
    """This stage fine-tunes a policy on data sets, by a recipe."""

    recipe_name: str | Path
    data: Sequence[str | Path | Dataset]
    card: str | None = None
    workers: int | None = None
    nodes: int | None = None
    gpus_per_node: int | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    placeholders: Collection[Dataset] = ()  # those of `data` that only show the shape of data to come

    def inputs(self) -> Inputs:
        essentials = self.recipe.essentials()
        return essentials.plus({"data fingerprints": [dataset.fingerprint for dataset in self.datasets]})

    def check(self) -> None:
        self._check_ranks(self.workload, self.ranks)

    def run(self, out: str | Path) -> StageResult:
        wanted = self.ranks
        if not cluster.under_torchrun():  # there, the first rank checks them for all
            self._refuse_bad_input()
        from embodia.stages.train import starting

        result = starting.start(partial(self._run, out), wanted, self.gpus_per_node)
        return result or StageResult(location(out), reused=False)

    @cached_property
    def recipe(self) -> Recipe:
        """The recipe, with the overrides applied."""
        return settings.load("recipe", self.recipe_name, Recipe, self.overrides)

    @cached_property
    def datasets(self) -> list[Dataset]:
        """The data sets to train on, opened."""
        if not self.data:
            raise InputError("`data` is empty. Give at least one data set.")
        card = load_card(self.card) if self.card else None
        return [data if isinstance(data, Dataset) else Dataset(data, card) for data in self.data]

    @cached_property
    def windows(self) -> list[Windows]:
        """The windows of each data set that training draws from."""
        return training_windows(self.recipe, self.datasets, self.placeholders)

    @cached_property
    def workload(self) -> Workload:
        """What training will cost, estimated without the model's weights."""
        windows = self.windows
        return self.recipe.workload(starting_point(self.recipe.model, self.recipe.policy), windows)

    @property
    def ranks(self) -> int | None:
        """The number of ranks that the user asked for, if any."""
        return ranks_asked_for(self.workers, self.nodes, self.gpus_per_node)

    def planned_policy(self) -> PlannedPolicy:
        """Describe the policy to come. Data sets with one embodiment share it, under the first one's name."""
        names: dict[Embodiment, str] = {}
        for dataset in self.datasets:
            names.setdefault(dataset.embodiment, dataset.name)
        name = f"a policy that is trained on {' and '.join(dataset.name for dataset in self.datasets)}"
        embodiments = {dataset_name: embodiment for embodiment, dataset_name in names.items()}
        return PlannedPolicy(name, self.recipe.policy, embodiments)

    def _refuse_bad_input(self) -> None:
        """Check the recipe and the data sets' metadata, before torch takes its seconds and its memory."""
        self.inputs()
        for dataset in self.datasets:
            if (dataset.lengths > limits.MOST_FRAMES).any():
                dataset.check_rows()

    def _check_ranks(self, workload: Workload, count: int | None) -> None:
        if count:
            layouts.check(self.recipe, workload, count)

    def _run(self, out: str | Path, rank_count: int | None, launch: "Launch") -> StageResult:
        """Claim the folder, and train with `launch` unless the run is already finished."""
        asked_at = time.time()
        recipe = self.recipe
        advice = f"To train on from its weights with these changes, give a new --out and --model {out}"
        _refuse_other_data(self.datasets, location(out), advice)
        with claim(out, "train", self.inputs(), work=checkpoints.FOLDER, advice=advice) as out:
            saved = resuming.readable(out)
            reused = is_finished(out, recipe)
            if saved and saved[-1].manifest.training:
                run_data.warn_of_later_edits(self.datasets, saved[-1].manifest.training, out)
            if reused:
                _warn_of_unused_inference_settings(recipe, saved[-1])
            else:
                job = replace(plan_job(recipe, self.datasets, out, str(self.recipe_name)), asked_at=asked_at)
                self._check_ranks(job.workload, rank_count)
                run_data.say_doubts(self.datasets)
                if recipe.trains_planner:
                    subtasks.say_for_planner(self.windows)
                else:
                    subtasks.say_for_policy(self.windows)
                if not saved:  # a resumed run may keep other edits than these windows have
                    run_data.say_who_drove(self.windows, recipe.data)
                launch_tracked(job, launch)
            return StageResult(out, reused, summary(out))


class SettledData(NamedTuple):
    """These are a run's data sets as it began with them, and what it takes from each."""

    datasets: Sequence[Dataset] = ()
    splits: Sequence[Split] = ()
    windows: Sequence[Windows] = ()
    records: Sequence[DataRecord] = ()

    def for_job(self) -> dict[str, Any]:
        """Return the fields of a `TrainJob` from which its ranks open the data sets."""
        return {
            "data": tuple(dataset.root for dataset in self.datasets),
            "cards": tuple(dataset.card for dataset in self.datasets),
            "edits": tuple(dataset.edits for dataset in self.datasets),
            "splits": tuple(self.splits),
        }


def settle_data(
    recipe: Recipe, datasets: Sequence[Dataset], out: Path, so_far: Training | None
) -> SettledData:
    """Settle the edits and the splits of a new run, or of one that resumes the training `so_far`."""
    if not datasets:
        return SettledData()
    if so_far:
        datasets = run_data.as_at_start(datasets, so_far, out)
        sides = [splits.split_of_resumed_run(so_far, *numbered) for numbered in enumerate(datasets)]
    else:
        sides = run_data.of_new_run(datasets, recipe.data.held_out, checkpoint_behind(recipe.model), out)
    sides = splits.without_copies(datasets, sides)
    windows = training_windows(recipe, datasets, sides=sides)
    data_records = list(map(records.of_dataset, datasets, sides, run_data.profiles(windows, so_far)))
    return SettledData(datasets, sides, windows, data_records)


def training_windows(
    recipe: Recipe,
    datasets: Sequence[Dataset],
    placeholders: Collection[Dataset] = (),
    sides: Sequence[Split] = (),
) -> list[Windows]:
    """Return the windows of each data set that the recipe trains on. A placeholder gets a single window."""
    shape = recipe.policy.window
    sides = sides or [split_for(dataset, recipe.data.held_out) for dataset in datasets]
    one_window = np.array([[0, 0, shape.reach + 1]])
    windows = [
        Windows(dataset, one_window, shape)
        if dataset in placeholders
        else split(dataset, recipe.data, shape, own_sides)[0]
        for dataset, own_sides in zip(datasets, sides, strict=True)
    ]
    if recipe.trains_planner:
        for own in windows:
            subtasks.require_subtasks(own)
    Mix(windows, recipe.data, recipe.seed, sides)  # it refuses weights that do not go with the data sets
    return windows


def plan_job(recipe: Recipe, datasets: Sequence[Dataset], out: Path, name: str = "recipe") -> TrainJob:
    """Settle what the ranks of a new or resumed run are told. A new run may get its base model written."""
    saved = resuming.readable(out)
    so_far = saved[-1].manifest.training if saved else None
    data = settle_data(recipe, datasets, out, so_far)
    if saved:
        spec = _resumed_spec(recipe, saved[-1])
    else:
        spec = recipe.policy.define(starting_point(recipe.model, recipe.policy), data.windows, out)
    return TrainJob(
        recipe=recipe,
        spec=spec,
        workload=recipe.workload(spec, data.windows),
        **data.for_job(),
        lineage=records.of_training(name, recipe, data.records, out, so_far),
        run=out,
        asked_at=time.time(),
    )


def _refuse_other_data(datasets: Sequence[Dataset], run: Path, advice: str) -> None:
    """Refuse to resume a run on data that has changed, in plainer words than two fingerprints."""
    saved = resuming.readable(run)
    training = saved[-1].manifest.training if saved else None
    for dataset, record in zip(datasets, training.data if training else (), strict=False):
        if dataset.fingerprint != record.fingerprint:
            raise InputError(
                f"{run} holds other work: it began on {record.episodes:,} episodes of {record.location}, and "
                f"{dataset.root} has {len(dataset.lengths):,}, with another fingerprint. {advice}"
            )


def _resumed_spec(recipe: Recipe, last: Checkpoint) -> PolicySpec:
    """Return the checkpoint's spec, with the recipe's values for the keys that a run may change."""
    policy = recipe.policy
    changeable = (*policy.SPEED_KEYS, *policy.INFERENCE_KEYS)
    wanted = inference.values_of(policy, changeable)
    stored = inference.values_of(last.spec.kind, changeable)
    changed = {key: value for key, value in wanted.items() if stored.get(key) != value}
    return inference.with_values(last.spec, changed)


def _warn_of_unused_inference_settings(recipe: Recipe, last: Checkpoint) -> None:
    changed = inference.changed_values(last.spec.kind, inference.inference_values(recipe.policy))
    if changed:
        progress.say(
            f"warning: The run is finished, so its checkpoints keep their {', '.join(changed)}. "
            "To act with other values, give them to `eval`, `serve` or `export` with --set."
        )
