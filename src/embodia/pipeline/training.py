"""This module finds or trains a job's runs. A run with the same inputs goes on, also to more steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from embodia import checkpoints
from embodia.checkpoints import Checkpoint, resuming
from embodia.errors import InputError
from embodia.pipeline import check, fingerprints
from embodia.pipeline.data import Prepared
from embodia.pipeline.folders import Folder, Folders, stored_form
from embodia.pipeline.stages import Stages
from embodia.pipeline.sweep import Variant, stage_name
from embodia.platform import progress
from embodia.policies import inference
from embodia.stages.train import Train

_FORMAT = checkpoints.Manifest.model_fields["version"].default


@dataclass
class Run:
    """A run is the training of one variant. Variants that differ only in inference share its folder."""

    variant: Variant
    stage: Train
    folder: Folder
    checkpoints: list[Checkpoint] = field(default_factory=list)  # up to its `steps`, once it is there
    failure: str | None = None

    @property
    def path(self) -> Path:
        return self.folder.path


def train_stage(variant: Variant, data: Sequence[Prepared]) -> Train:
    """Return the train stage of one variant."""
    pipeline = variant.pipeline
    return Train(
        pipeline.train.recipe,
        [one.dataset for one in data],
        workers=pipeline.train.workers,
        nodes=pipeline.cluster.nodes if pipeline.cluster else None,
        gpus_per_node=pipeline.cluster.gpus_per_node if pipeline.cluster else None,
        overrides=variant.recipe.model_dump(mode="json"),  # all of it, as its file may have been edited since
        placeholders=[one.dataset for one in data if not one.exists],
    )


def train_all(stages: Stages, variants: Sequence[Variant], data: Sequence[Sequence[Prepared]]) -> list[Run]:
    """Train each variant on its data sets. All are checked before the first starts."""
    runs = [_find(stages.folders, one, its, variants) for one, its in zip(variants, data, strict=True)]
    by_error = len(variants) > 1 and not variants[0].pipeline.eval
    remarks = [
        ""
        if run.checkpoints
        else check.training(run.variant, run.stage, ranks_by_error=by_error, here=not stages.dry_run)
        for run in runs
    ]
    for run, remark in zip(runs, remarks, strict=True):
        try:
            _train(stages, run, remark)
        except InputError as error:  # a rate that diverges is a result of the sweep, and not its end
            for sharing in runs:
                if sharing.folder is run.folder:
                    sharing.failure = str(error)
            if all(one.failure for one in runs):
                raise
            progress.say(f"warning: {run.variant.label()} failed, and the sweep goes on. {error}")
    return runs


def _find(folders: Folders, variant: Variant, data: Sequence[Prepared], variants: Sequence[Variant]) -> Run:
    """Return the variant's run: a finished one, else the furthest that can go on, else a new one."""
    steps = variant.recipe.steps
    stage = train_stage(variant, data)
    with variant.keys.blaming("train"):
        about = {
            "format": _FORMAT,
            "model files": fingerprints.of_model(variant.recipe.model),
            "data sets": [one.fingerprint for one in data],
            "names": list(variant.pipeline.data)
            if len(data) > 1
            else [],  # the recipe may treat them by name
        }
    inputs = variant.recipe.essentials().plus(about)
    unfinished: list[tuple[int, Folder]] = []
    for folder in _suitable(folders.holding("train", inputs), variant, variants):
        step = max((one.step for one in resuming.readable(folder.path)), default=0)
        # Any other checkpoint was on its way to more steps, under their schedule.
        aimed_here = steps in (folder.note.recipe.get("steps"), *folder.note.reached)
        saved = _up_to(folder.path, steps) if aimed_here else []
        if saved:
            return Run(variant, stage, folder, saved)
        if step < steps or (step == steps and aimed_here):
            unfinished.append((step, folder))
    if unfinished:
        step, folder = max(unfinished, key=lambda one: one[0])
        folder.reason = f"from step {step}" if step else folder.reason
    else:
        folder = folders.new(_name(variant), "train", inputs)
    folder.change(recipe=stored_form(variant.recipe.model_dump(mode="json")))
    return Run(variant, stage, folder)


def _suitable(candidates: Sequence[Folder], variant: Variant, variants: Sequence[Variant]) -> list[Folder]:
    """Narrow down folders that have the variant's inputs. Those with its inference settings come first."""
    recipe = variant.recipe
    whole = stored_form(recipe.model_dump(mode="json"))
    # Keys that a run may change as it goes, such as `steps`, part two runs only if the sweep is over them.
    siblings = [other.recipe for other in variants if other.recipe.essentials() == recipe.essentials()]
    dumps = [stored_form(sibling.model_dump(mode="json")) for sibling in siblings]
    must_match = {key for key in whole if any(dump.get(key) != whole[key] for dump in dumps)}
    for_inference = {inference.PREFIX + key for key in recipe.policy.INFERENCE_KEYS}
    if variant.pipeline.eval:  # otherwise runs are ranked by an error that training measures with them
        must_match -= for_inference
    # The recipe has no value that could undo an inference key which it has dropped.
    must_match |= for_inference - whole.keys()

    def differing(folder: Folder, keys: set[str]) -> int:
        return sum(folder.note.recipe.get(key) != whole.get(key) for key in keys)

    matching = [folder for folder in candidates if not differing(folder, must_match)]
    return sorted(matching, key=lambda folder: differing(folder, for_inference))


def _name(variant: Variant) -> str:
    """Name a run after the keys that set it apart, except those that only change its evaluation."""
    shared = [f"train.set.policy.{key}" for key in variant.recipe.policy.INFERENCE_KEYS]
    return stage_name("train", variant.label(without=shared if variant.pipeline.eval else ()))


def _up_to(run: Path, steps: int) -> list[Checkpoint]:
    """Return the run's checkpoints up to that of `steps`, or none if that one is missing."""
    saved = [checkpoint for checkpoint in resuming.readable(run) if checkpoint.step <= steps]
    return saved if saved and saved[-1].step == steps and saved[-1].seems_intact else []


def _train(stages: Stages, run: Run, remark: str) -> None:
    steps = run.variant.recipe.steps

    def make() -> None:
        run.stage.run(run.path)
        run.folder.change(reached=tuple(sorted({*run.folder.note.reached, steps})))

    stages.run(_name(run.variant), run.folder, bool(run.checkpoints), make, remark)
    if stages.acts and not run.checkpoints:
        run.checkpoints = _up_to(run.path, steps)
