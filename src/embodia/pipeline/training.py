"""This module finds or trains a job's runs. A run with the same inputs goes on, also to more steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embodia import checkpoints
from embodia.checkpoints import Checkpoint, resuming
from embodia.errors import InputError
from embodia.pipeline import check, fingerprints
from embodia.pipeline.data import PreparedDataset
from embodia.pipeline.folders import Folder, Folders, stored_form
from embodia.pipeline.stages import StageRunner
from embodia.pipeline.sweep import Variant, stage_name
from embodia.platform import progress
from embodia.platform.config.inputs import Inputs
from embodia.policies import inference
from embodia.stages.train import Train

_FORMAT = checkpoints.Manifest.model_fields["version"].default


@dataclass
class Run:
    """A run is the training of one variant. Variants that differ only in inference share its folder."""

    variant: Variant
    data: dict[str, PreparedDataset]  # by their names in the pipeline
    stage: Train
    folder: Folder
    checkpoints: list[Checkpoint] = field(default_factory=list)  # up to its `steps`, once it is there
    failure: str | None = None

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def inference_settings(self) -> dict[str, Any]:
        """The recipe's present inference settings, which the checkpoints may not have been stored with."""
        return inference.inference_values(self.variant.recipe.policy)

    def is_shared_among(self, runs: Sequence["Run"]) -> bool:
        """Tell whether another variant's run has the same folder."""
        return any(other is not self and other.path == self.path for other in runs)


def train_stage(variant: Variant, data: Sequence[PreparedDataset]) -> Train:
    """Return the train stage of one variant."""
    pipeline = variant.pipeline
    return Train(
        pipeline.train.recipe,
        [prepared.dataset for prepared in data],
        workers=pipeline.train.workers,
        nodes=pipeline.cluster.nodes if pipeline.cluster else None,
        gpus_per_node=pipeline.cluster.gpus_per_node if pipeline.cluster else None,
        overrides=variant.recipe.model_dump(mode="json"),  # all of it, as its file may have been edited since
        placeholders=[prepared.dataset for prepared in data if not prepared.exists],
    )


def train_all(
    runner: StageRunner, variants: Sequence[Variant], data: Sequence[Sequence[PreparedDataset]]
) -> list[Run]:
    """Train each variant on its data sets. All are checked before the first starts."""
    runs: list[Run] = []
    for variant, datasets in zip(variants, data, strict=True):
        run = _find_run(runner.folders, variant, datasets, variants)
        will_train = not run.checkpoints and all(other.folder is not run.folder for other in runs)
        if will_train:
            run.folder.update_record(recipe=stored_form(variant.recipe.model_dump(mode="json")))
        runs.append(run)
    ranks_by_error = len(variants) > 1 and not variants[0].pipeline.suites

    def check_run(run: Run) -> str:
        if run.checkpoints:
            return ""
        return check.training(run.variant, run.stage, ranks_by_error=ranks_by_error, here=not runner.dry_run)

    remarks = [check_run(run) for run in runs]
    for run, remark in zip(runs, remarks, strict=True):
        try:
            _train(runner, run, remark, is_shared=run.is_shared_among(runs))
        except InputError as error:  # a rate that diverges is a result of the sweep, and not its end
            for other in runs:
                if other.folder is run.folder:
                    other.failure = str(error)
            if all(other.failure for other in runs):
                raise
            progress.say(f"warning: {run.variant.label()} failed, and the sweep goes on. {error}")
    return runs


def _find_run(
    folders: Folders, variant: Variant, data: Sequence[PreparedDataset], variants: Sequence[Variant]
) -> Run:
    """Return the variant's run: a finished one, else the furthest that can go on, else a new one."""
    steps = variant.recipe.steps
    stage = train_stage(variant, data)
    by_name = dict(zip(variant.pipeline.data, data, strict=True))
    inputs = _inputs(variant, data)
    unfinished: list[tuple[int, Folder]] = []
    for folder in _suitable(folders.find("train", inputs), variant, variants):
        step = max((checkpoint.step for checkpoint in resuming.readable(folder.path)), default=0)
        # Any other checkpoint was on its way to more steps, under their schedule.
        aimed_here = steps in (folder.record.recipe.get("steps"), *folder.record.reached)
        saved = _checkpoints_up_to(folder.path, steps) if aimed_here else []
        if saved:
            return Run(variant, by_name, stage, folder, saved)
        if step < steps or (step == steps and aimed_here):
            unfinished.append((step, folder))
    if unfinished:
        step, folder = max(unfinished, key=lambda step_and_folder: step_and_folder[0])
        if step:
            folder.reason = f"from step {step}"
    else:
        folder = folders.add(_run_name(variant), "train", inputs)
    return Run(variant, by_name, stage, folder)


def _inputs(variant: Variant, data: Sequence[PreparedDataset]) -> Inputs:
    """Return all that decides what a run learns, to which its folder is bound."""
    with variant.keys.blaming("train"):
        model_fingerprint = fingerprints.of_model(variant.recipe.model)
    names = list(variant.pipeline.data) if len(data) > 1 else []  # the recipe may treat data sets by name
    return variant.recipe.essentials().plus(
        {
            "format": _FORMAT,
            "model files": model_fingerprint,
            "data sets": [prepared.fingerprint for prepared in data],
            "names": names,
        }
    )


def _suitable(candidates: Sequence[Folder], variant: Variant, variants: Sequence[Variant]) -> list[Folder]:
    """Narrow down folders that have the variant's inputs. Those with its inference settings come first."""
    recipe = variant.recipe
    values = stored_form(recipe.model_dump(mode="json"))
    # Keys that a run may change as it goes, such as `steps`, part two runs only if the sweep is over them.
    siblings = [other.recipe for other in variants if other.recipe.essentials() == recipe.essentials()]
    dumps = [stored_form(sibling.model_dump(mode="json")) for sibling in siblings]
    must_match = {key for key in values if any(dump.get(key) != values[key] for dump in dumps)}
    inference_keys = {inference.PREFIX + key for key in recipe.policy.INFERENCE_KEYS}
    must_match -= inference_keys
    # The recipe has no value that could undo an inference key which it has dropped.
    must_match |= inference_keys - values.keys()

    def count_differences(folder: Folder, keys: set[str]) -> int:
        return len([key for key in keys if folder.record.recipe.get(key) != values.get(key)])

    matching = [folder for folder in candidates if not count_differences(folder, must_match)]
    return sorted(matching, key=lambda folder: count_differences(folder, inference_keys))


def _run_name(variant: Variant) -> str:
    """Name a run after the keys that set it apart, except those that only change its evaluation."""
    shared = [f"train.set.policy.{key}" for key in variant.recipe.policy.INFERENCE_KEYS]
    return stage_name("train", variant.label(without=shared))


def _checkpoints_up_to(run: Path, steps: int) -> list[Checkpoint]:
    """Return the run's checkpoints up to that of `steps`, or none if that one is missing."""
    saved = [checkpoint for checkpoint in resuming.readable(run) if checkpoint.step <= steps]
    return saved if saved and saved[-1].step == steps and saved[-1].seems_intact else []


def _train(runner: StageRunner, run: Run, remark: str, is_shared: bool) -> None:
    """Train a run unless it has its checkpoints, and record the `steps` that it reached."""
    steps = run.variant.recipe.steps

    def make() -> None:
        run.stage.run(run.path)
        run.folder.update_record(reached=tuple(sorted({*run.folder.record.reached, steps})))

    name = _run_name(run.variant) if is_shared else stage_name("train", run.variant.label())
    runner.run(name, run.folder, bool(run.checkpoints), make, remark)
    if runner.executes and not run.checkpoints:
        run.checkpoints = _checkpoints_up_to(run.path, steps)
