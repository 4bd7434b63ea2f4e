"""This module finds or trains a job's runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embodia import checkpoints
from embodia.checkpoints import Checkpoint
from embodia.errors import InputError
from embodia.pipeline import check, fingerprints, run_folders
from embodia.pipeline.data import PreparedDataset
from embodia.pipeline.folders import Folder, Folders, stored_form
from embodia.pipeline.stages import StageRunner
from embodia.pipeline.sweep import Variant, stage_name
from embodia.platform import progress
from embodia.platform.config.inputs import Inputs
from embodia.policies import inference
from embodia.stages.reinforce import Reinforce
from embodia.stages.train import Train

FORMAT = checkpoints.Manifest.model_fields["version"].default


@dataclass
class Run:
    """A run is one variant's training, by imitation or, if it has a `start`, by reinforcement learning.

    Variants that differ only in inference, or in a later stage, share its folder.
    """

    variant: Variant
    data: dict[str, PreparedDataset]  # by their names in the pipeline
    stage: Train | Reinforce
    folder: Folder
    checkpoints: list[Checkpoint] = field(default_factory=list)  # up to its `steps`, once it is there
    failure: str | None = None
    start: "Run | None" = None  # the run whose last checkpoint it improves

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def label(self) -> str:
        """The values of the swept keys that bear on this run."""
        return self.variant.label() if self.start else self.variant.training_label()

    @property
    def inference_settings(self) -> dict[str, Any]:
        """The recipe's present inference settings, which the checkpoints may not have been stored with."""
        return inference.inference_values(self.stage.recipe.policy)

    @property
    def candidates(self) -> list[Checkpoint]:
        """The checkpoints to evaluate. The start's comes first, as practice may also make a policy worse."""
        if self.start and self.checkpoints:
            return [self.start.checkpoints[-1], *self.checkpoints]
        return self.checkpoints

    def maker_of(self, candidate: Checkpoint) -> "Run":
        """Return the run that wrote one of the candidates: this one, or its start."""
        return self.start if self.start and candidate not in self.checkpoints else self

    def is_shared_among(self, runs: Sequence["Run"]) -> bool:
        """Tell whether a run with another label has the same folder, or a borrowed one of its name."""
        return any(other.label != self.label and other.path.name == self.path.name for other in runs)

    def note_recipe(self, earlier: Sequence["Run"]) -> None:
        """Put the recipe on the folder's record if this run will train there, and none of `earlier` will."""
        if not self.checkpoints and all(other.folder is not self.folder for other in earlier):
            self.folder.update_record(recipe=stored_form(self.stage.recipe.model_dump(mode="json")))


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
    ranks_by_error = len(variants) > 1 and not variants[0].pipeline.suites
    runs: list[Run] = []
    remarks = []
    for variant, datasets in zip(variants, data, strict=True):
        stage = train_stage(variant, datasets)
        folder, saved = _find_folder(runner.folders, variant, datasets, variants)
        run = Run(variant, dict(zip(variant.pipeline.data, datasets, strict=True)), stage, folder, saved)
        run.note_recipe(earlier=runs)
        runs.append(run)
        here = not runner.dry_run
        remarks.append(
            "" if saved else check.training(variant, stage, ranks_by_error=ranks_by_error, here=here)
        )
    for run, remark in zip(runs, remarks, strict=True):
        name = _shared_name(run.variant) if run.is_shared_among(runs) else stage_name("train", run.label)
        complete(runner, name, run, remark, runs)
    return runs


def complete(runner: StageRunner, name: str, run: Run, remark: str, runs: Sequence[Run]) -> None:
    """Take a run to its `steps`, unless it is there. Its failure is raised only if all `runs` have failed."""
    steps = run.stage.recipe.steps

    def make() -> None:
        run.stage.run(run.path)
        run.folder.update_record(reached=tuple(sorted({*run.folder.record.reached, steps})))

    try:
        runner.run(name, run.folder, bool(run.checkpoints), make, remark)
    except InputError as error:  # a rate that diverges is a result of the sweep, and not its end
        for other in runs:
            if other.folder is run.folder:
                other.failure = str(error)
        if all(other.failure for other in runs):
            raise
        progress.say(f"warning: {run.label} failed, and the sweep goes on. {error}")
        return
    if runner.executes and not run.checkpoints:
        run.checkpoints = run_folders.checkpoints_up_to(run.path, steps)


def _find_folder(
    folders: Folders, variant: Variant, data: Sequence[PreparedDataset], variants: Sequence[Variant]
) -> tuple[Folder, list[Checkpoint]]:
    """Return the folder of the variant's run, and its checkpoints if it is finished."""
    recipe = variant.recipe
    siblings = [other.recipe for other in variants if other.recipe.essentials() == recipe.essentials()]
    return run_folders.find(folders, _shared_name(variant), "train", _inputs(variant, data), recipe, siblings)


def _inputs(variant: Variant, data: Sequence[PreparedDataset]) -> Inputs:
    """Return all that decides what a run learns, to which its folder is bound."""
    with variant.keys.blaming("train"):
        model_fingerprint = fingerprints.of_model(variant.recipe.model)
    names = list(variant.pipeline.data) if len(data) > 1 else []  # the recipe may treat data sets by name
    return variant.recipe.essentials().plus(
        {
            "format": FORMAT,
            "model files": model_fingerprint,
            "data sets": [prepared.fingerprint for prepared in data],
            "names": names,
        }
    )


def _shared_name(variant: Variant) -> str:
    """Name a run after the keys that set it apart, except those that only change its evaluation."""
    shared = [f"train.set.policy.{key}" for key in variant.recipe.policy.INFERENCE_KEYS]
    return stage_name("train", variant.training_label(without=shared))
