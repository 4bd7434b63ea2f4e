"""This module runs a whole job from one YAML file.

The stages are walked twice. The first walk only checks them, and finds those that are missing.
The second runs the missing ones.
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from embodia.errors import InputError
from embodia.pipeline import check, data, evaluation, held_out, reinforcement, schema, sweep
from embodia.pipeline.keys import Keys
from embodia.pipeline.ranking import RankedRun, rank
from embodia.pipeline.stages import StageRunner
from embodia.pipeline.sweep import Variant, stage_name
from embodia.pipeline.training import train_all, train_stage
from embodia.platform import cluster, progress, tracking
from embodia.platform.storage.files import is_remote, location
from embodia.platform.storage.output import claim, refuse_foreign
from embodia.policies import Exported
from embodia.schema import stable_dump
from embodia.stages.evaluate import Evaluate
from embodia.stages.export import Export
from embodia.stages.protocol import StageResult


def run(
    name: str | Path,
    out: str | Path | None = None,
    *,
    dry_run: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> StageResult:
    """Run the stages of a pipeline that `out` still lacks. A dry run writes nothing and starts nothing.

    The summary lists the `stages` and the `ranking`.
    """
    if cluster.under_torchrun():
        raise InputError("`run` starts its own ranks with Ray. Under torchrun, use `embodia train`.")
    keys = Keys(name, overrides or {})
    variants = sweep.variants(keys)
    out = location(out or Path("runs") / keys.title)
    evaluations = check.open_evaluations(variants[0])
    refuse_foreign(out, "run")
    has_export = variants[0].pipeline.export is not None
    if has_export and is_remote(out):
        with keys.blaming("export"):
            raise InputError(f"it needs a disk. Remove it, and give `embodia export` the run in {out}.")

    other_outputs = [location(other) for other in variants[0].pipeline.reuse]
    with tempfile.TemporaryDirectory(prefix="embodia-") as scratch:
        runner = StageRunner(out, other_outputs, Path(scratch), dry_run)
        ranking = _walk(runner, variants, evaluations)
    if not (dry_run or runner.all_reused):
        with claim(out, "run", {}), tracking.run("run", {**keys, "out": out}, out):
            runner = StageRunner(out, other_outputs)
            ranking = _walk(runner, variants, evaluations)

    _print_stages(runner)
    stages = [
        {"name": stage.name, "out": str(stage.out), "reused": stage.reused}
        for stage in runner.visited.values()
    ]
    summary = {"stages": stages, "ranking": [ranked.summary() for ranked in ranking]}
    return StageResult(out, runner.all_reused, summary)


def _walk(
    runner: StageRunner, variants: Sequence[Variant], evaluations: Mapping[str, Evaluate]
) -> list[RankedRun]:
    """Visit the stages in order, and return the ranking. It is empty while a stage is still missing."""
    prepared = data.prepare(runner, variants)
    for variant, datasets in zip(variants, prepared, strict=True):
        check.later_stages(variant, train_stage(variant, datasets), evaluations)
        if not evaluations:
            held_out.check(variant)
    runs = train_all(runner, variants, prepared)
    if variants[0].pipeline.reinforce:
        runs = reinforcement.reinforce_all(runner, runs)

    verdicts = {}
    for suite, stage in evaluations.items():
        name = stage_name("eval", suite) if len(evaluations) > 1 else "eval"
        verdict = evaluation.evaluate(runner, name, stage, runs)
        if verdict:
            verdicts[suite] = verdict
    errors = {} if evaluations else held_out.evaluate(runner, runs)
    is_trained = runner.executes or all(run.checkpoints for run in runs)
    is_evaluated = len(verdicts) == len(evaluations) and errors is not None
    ranking = rank(runs, verdicts, errors or {}) if is_trained and is_evaluated else []

    export_settings = variants[0].pipeline.export
    if export_settings:
        _export(runner, export_settings, ranking[0] if ranking else None)
    return ranking


def _export(runner: StageRunner, settings: schema.Export, best: RankedRun | None) -> None:
    """Export the best checkpoint with its recipe's inference settings. `best` is None while it is to come."""
    stage = None
    if best and best.checkpoint:
        inference_settings = best.run.maker_of(best.checkpoint).inference_settings
        stage = Export(best.checkpoint.path, settings.to, settings.embodiment, inference_settings)
    inputs = stable_dump(settings) | {
        "format": Exported.model_fields["version"].default,
        "checkpoint": stage.inputs()["checkpoint"] if stage else "to come",
    }
    folder = runner.folders.find_or_add("export", "export", inputs)

    def make() -> None:
        assert stage
        stage.run(folder.path)

    runner.run("export", folder, folder.has_finished(Exported.FILE), make)


def _print_stages(runner: StageRunner) -> None:
    """Print a line for each stage, which says where its output is or would be."""
    width = max(len(stage.name) for stage in runner.visited.values())
    for stage in runner.visited.values():
        remark = ""
        if stage.reused:
            verb = "is already in"
        elif runner.executes:
            verb = "is now in"
        else:
            verb = "would write"
            remark = f" ({stage.remark})" if stage.remark else ""
        progress.say(f"{stage.name:<{width}}  {verb:<13} {stage.out}{remark}")
