"""A job's training runs. One with the same inputs goes on, also to more steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from embodia import checkpoints
from embodia.checkpoints import Checkpoint, resuming
from embodia.errors import InputError
from embodia.pipeline import check, fingerprints
from embodia.pipeline.data import Prepared
from embodia.pipeline.folders import Folder, Folders, as_stored
from embodia.pipeline.stages import Stages
from embodia.pipeline.sweep import Variant, stage_name
from embodia.platform import progress
from embodia.stages.train.stage import train

_FORMAT = checkpoints.Manifest.model_fields["version"].default


@dataclass
class Run:
    variant: Variant
    data: Sequence[Prepared]
    folder: Folder
    checkpoints: list[Checkpoint] = field(default_factory=list)  # up to its `steps`, once it is there
    failure: str | None = None

    @property
    def path(self) -> Path:
        return self.folder.path


def train_all(stages: Stages, variants: Sequence[Variant], data: Sequence[Sequence[Prepared]]) -> list[Run]:
    """All are checked before the first starts."""
    runs = [_find(stages.folders, one, its, variants) for one, its in zip(variants, data, strict=True)]
    by_error = len(variants) > 1 and not variants[0].pipeline.eval
    outlooks = [
        ""
        if run.checkpoints
        else check.training(run.variant, run.data, ranks_by_error=by_error, here=not stages.dry_run)
        for run in runs
    ]
    for run, outlook in zip(runs, outlooks, strict=True):
        try:
            _train(stages, run, outlook)
        except InputError as error:  # a rate that diverges is a result of the sweep, and not its end
            run.failure = str(error)
            if run is runs[-1] and not any(one.checkpoints for one in runs):
                raise
            progress.say(f"warning: {run.variant.label()} failed, and the sweep goes on. {error}")
    return runs


def _find(folders: Folders, variant: Variant, data: Sequence[Prepared], variants: Sequence[Variant]) -> Run:
    recipe, steps = variant.recipe, variant.recipe.steps
    with variant.keys.blaming("train"):
        inputs = recipe.essentials() | {
            "format": _FORMAT,
            "model files": fingerprints.of_model(recipe.model),
            "data sets": [one.fingerprint for one in data],
            "names": list(variant.pipeline.data) * (len(data) > 1),  # the recipe may treat them by name
        }
    # Keys that a run may change as it goes, such as `steps`, part two runs only if the sweep is over them.
    whole = as_stored(recipe.model_dump(mode="json"))
    siblings = [other.recipe for other in variants if other.recipe.essentials() == recipe.essentials()]
    dumps = [as_stored(sibling.model_dump(mode="json")) for sibling in siblings]
    swept = [key for key in whole if any(dump.get(key) != whole[key] for dump in dumps)]
    unfinished: list[tuple[int, Folder]] = []
    for folder in folders.holding("train", inputs):
        if all(folder.note.recipe.get(key) == whole[key] for key in swept):
            step = max((one.step for one in resuming.readable(folder.path)), default=0)
            # Any other checkpoint was on its way to more steps, under their schedule.
            aimed_here = steps in (folder.note.recipe.get("steps"), *folder.note.reached)
            if aimed_here and (saved := _up_to(folder.path, steps)):
                return Run(variant, data, folder, saved)
            if step < steps or (step == steps and aimed_here):
                unfinished.append((step, folder))
    if unfinished:
        step, folder = max(unfinished, key=lambda one: one[0])
        folder.reason = f"from step {step}" if step else folder.reason
    else:
        folder = folders.new(stage_name("train", variant.label()), "train", inputs)
    folder.change(recipe=whole)
    return Run(variant, data, folder)


def _up_to(run: Path, steps: int) -> list[Checkpoint]:
    """None of them, unless that of `steps` is there."""
    saved = [checkpoint for checkpoint in resuming.readable(run) if checkpoint.step <= steps]
    return saved if saved and saved[-1].step == steps and saved[-1].seems_intact else []


def _train(stages: Stages, run: Run, outlook: str) -> None:
    pipeline, recipe = run.variant.pipeline, run.variant.recipe

    def make() -> None:
        train(
            pipeline.train.recipe,
            [one.dataset for one in run.data],
            run.path,
            workers=pipeline.train.workers,
            nodes=pipeline.cluster.nodes if pipeline.cluster else None,
            gpus_per_node=pipeline.cluster.gpus_per_node if pipeline.cluster else None,
            overrides=recipe.model_dump(mode="json"),  # all of it, as its file may have been edited since
        )
        run.folder.change(reached=tuple(sorted({*run.folder.note.reached, recipe.steps})))

    stages.run(stage_name("train", run.variant.label()), run.folder, bool(run.checkpoints), make, outlook)
    if stages.acts and not run.checkpoints:
        run.checkpoints = _up_to(run.path, recipe.steps)
