"""A whole job, from one YAML file: it is checked, and then whatever is not there yet runs."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from embodia.errors import InputError
from embodia.eval import results
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.verdict import Verdict
from embodia.pipeline import carry, check, data, ranking, sweep
from embodia.pipeline.keys import Keys
from embodia.pipeline.schema import Eval, Export
from embodia.pipeline.stages import Stages
from embodia.pipeline.sweep import Variant, stage_name
from embodia.pipeline.training import Run, train_all
from embodia.platform import progress, tracking
from embodia.platform.cluster import ranks
from embodia.platform.storage.files import is_remote, location, read_stored
from embodia.platform.storage.output import StageResult, claim, refuse_foreign
from embodia.policies import Exported
from embodia.stages.evaluate.stage import evaluate, request_for
from embodia.stages.export import export


def run(
    name: str | Path,
    out: str | Path | None = None,
    *,
    dry_run: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> StageResult:
    """The summary has the `stages` and the `ranking`. A dry run writes nothing and starts nothing."""
    if ranks.under_torchrun():
        raise InputError("`run` starts its own ranks with Ray. Under torchrun, use `embodia train`.")
    keys = Keys(name, overrides or {})
    variants, out = sweep.variants(keys), location(out or Path("runs") / keys.title)
    arenas = check.open_suites(variants[0])
    refuse_foreign(out, "run")
    if variants[0].pipeline.export and is_remote(out):
        with keys.blaming("export"):
            raise InputError(f"it needs a disk. Remove it, and give `embodia export` the run in {out}.")
    with tempfile.TemporaryDirectory(prefix="embodia-") as scratch:
        places = _walk(stages := Stages(out, Path(scratch), dry_run), variants, arenas)
    if not (dry_run or all(stage.reused for stage in stages.met.values())):
        with claim(out, "run", {}), tracking.run(keys.title, {**keys, "out": out}):
            places = _walk(stages := Stages(out), variants, arenas)
    _tell(stages)
    met = stages.met.values()
    summary = {
        "stages": [{"name": stage.name, "out": str(stage.out), "reused": stage.reused} for stage in met],
        "ranking": [place.summary() for place in places],
    }
    return StageResult(out, all(stage.reused for stage in met), summary)


def _walk(
    stages: Stages, variants: Sequence[Variant], arenas: Mapping[str, ResolvedSuite]
) -> list[ranking.Place]:
    """There is no ranking while a stage that it rests on is missing."""
    pipeline, prepared = variants[0].pipeline, data.prepare(stages, variants)
    for variant, its in zip(variants, prepared, strict=True):
        check.fit(variant, its, arenas)
    runs = train_all(stages, variants, prepared)
    verdicts = {}
    for suite, arena in arenas.items():
        assert pipeline.eval
        name = stage_name("eval", Path(suite).stem * (len(arenas) > 1))
        if verdict := _evaluate(stages, name, suite, arena, pipeline.eval, runs):
            verdicts[Path(suite).stem] = verdict
    trained = stages.acts or all(one.checkpoints for one in runs)
    places = ranking.rank(runs, verdicts) if trained and len(verdicts) == len(arenas) else []
    if pipeline.export:
        _export(stages, pipeline.export, places)
    return places


def _evaluate(
    stages: Stages, name: str, suite: str, arena: ResolvedSuite, wanted: Eval, runs: Sequence[Run]
) -> Verdict | None:
    """All runs in one evaluation, so that they are compared on the same episodes."""
    field = {str(one.path): one.identity for run in runs for one in run.checkpoints}
    to_come = [run.path.name for run in runs if not (stages.acts or run.checkpoints)]
    inputs = arena.suite.model_dump(mode="json", exclude={"timeout", "simulator"}) | {
        "format": results.Row.model_fields["version"].default,
        "simulator": sorted(arena.suite.simulator.items()),
        "select": wanted.select,
        "checkpoints": sorted((ranking.within(path), field[path]) for path in field) + to_come,
    }
    folder = stages.folders.take(name, "eval", inputs)

    def make() -> None:
        earlier = stages.folders.earlier(folder, "format", "seed", "simulator")
        with claim(folder.path, "eval", request_for(arena.suite)):
            carry.played(earlier, set(field.values()), arena, folder.path)
        whole = arena.suite.model_dump(mode="json")  # its file may have been edited since
        evaluate(
            list(field), suite, folder.path, workers=wanted.workers, select=wanted.select, overrides=whole
        )

    if stages.run(name, folder, folder.has_finished(results.SUMMARY), make):
        return read_stored(folder.path / results.SUMMARY, Verdict)
    return None


def _export(stages: Stages, wanted: Export, places: Sequence[ranking.Place]) -> None:
    best = places[0].checkpoint if places else None
    inputs = wanted.model_dump() | {
        "format": Exported.model_fields["version"].default,
        "checkpoint": best.identity if best else "to come",
    }
    folder = stages.folders.take("export", "export", inputs)

    def make() -> None:
        assert best
        export(best.path, folder.path, to=wanted.to, embodiment=wanted.embodiment)

    stages.run("export", folder, folder.has_finished(Exported.FILE), make)


def _tell(stages: Stages) -> None:
    width = max(len(stage.name) for stage in stages.met.values())
    for stage in stages.met.values():
        verb = "is already in" if stage.reused else "is now in" if stages.acts else "would write"
        remark = f" ({stage.remark})" if stage.remark and not (stages.acts or stage.reused) else ""
        progress.say(f"{stage.name:<{width}}  {verb:<13} {stage.out}{remark}")
