"""This module lets the last checkpoint of each of a job's training runs practise in a simulator."""

from collections.abc import Sequence

from embodia.checkpoints.policy_ref import PlannedPolicy, StoredPolicy
from embodia.pipeline import check, run_folders
from embodia.pipeline.stages import StageRunner
from embodia.pipeline.sweep import Variant, stage_name
from embodia.pipeline.training import FORMAT, Run, complete
from embodia.platform.config import settings
from embodia.platform.config.inputs import Inputs
from embodia.stages.reinforce import Reinforce, gpus
from embodia.stages.train import Train
from embodia.training import recipe_kind


def reinforce_all(runner: StageRunner, trained: Sequence[Run]) -> list[Run]:
    """Return a run of reinforcement learning in place of each trained one that did not fail.

    All are checked before the first starts.
    """
    starts = [run for run in trained if not run.failure]
    stages = [_stage(start.variant, _starting_policy(start)) for start in starts]
    all_inputs = [_inputs(start, stage) for start, stage in zip(starts, stages, strict=True)]
    runs: list[Run] = []
    remarks = []
    for start, stage, inputs in zip(starts, stages, all_inputs, strict=True):
        variant = start.variant
        siblings = [other.recipe for other, its in zip(stages, all_inputs, strict=True) if its == inputs]
        folder, saved = run_folders.find(
            runner.folders, _name(variant), "reinforce", inputs, stage.recipe, siblings
        )
        run = Run(variant, start.data, stage, folder, saved, start=start)
        run.note_recipe(earlier=runs)
        runs.append(run)
        assert isinstance(start.stage, Train)
        remarks.append(
            "" if saved else check.reinforcement(variant, stage, start.stage, here=not runner.dry_run)
        )
    for run, remark in zip(runs, remarks, strict=True):
        complete(runner, _name(run.variant), run, remark, runs)
    return [*runs, *(run for run in trained if run.failure)]


def _name(variant: Variant) -> str:
    return stage_name("reinforce", variant.label())


def _starting_policy(start: Run) -> StoredPolicy | PlannedPolicy:
    if start.checkpoints:
        return StoredPolicy.of_checkpoint(start.checkpoints[-1]).overridden(start.inference_settings)
    assert isinstance(start.stage, Train)
    return start.stage.planned_policy()


def _stage(variant: Variant, policy: StoredPolicy | PlannedPolicy) -> Reinforce:
    """Return the reinforce stage of one variant."""
    keys = variant.keys
    section = variant.pipeline.reinforce
    assert section
    for_suite, for_recipe = settings.split_section("suite", keys.under("reinforce.set"))
    with keys.blaming("reinforce.recipe"):
        recipe_kind.require_reinforcement(section.recipe, for_recipe)
    with keys.blaming("reinforce.suite"):
        settings.locate("suite", section.suite)

    workers = section.workers
    rollout_gpus = section.rollout_gpus
    named = variant.pipeline.cluster
    if named and section.rollout_workers == 0:
        workers = workers or named.nodes * named.gpus_per_node
    elif named:  # the ranks and the rollout workers divide its GPUs
        with keys.blaming("cluster"):
            division = gpus.divide(named.nodes * named.gpus_per_node, workers, rollout_gpus, private=True)
        workers = division.ranks
        rollout_gpus = None if division.shared else division.rollout_gpus
    return Reinforce(
        section.recipe,
        policy,
        section.suite,
        workers=workers,
        rollout_workers=section.rollout_workers,
        rollout_gpus=rollout_gpus,
        overrides=for_recipe,
        suite_overrides=for_suite,
    )


def _inputs(start: Run, stage: Reinforce) -> Inputs:
    """Return all that decides what a run learns, to which its folder is bound."""
    with start.variant.keys.blaming("reinforce"):
        inputs = stage.inputs().plus({"format": FORMAT})
    return inputs if start.checkpoints else inputs.plus({"starting policy": f"to come in {start.path.name}"})
