"""A whole job, from one YAML file: it is checked, and then whatever is not there yet runs."""

import json
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from embodia.errors import InputError
from embodia.pipeline import check, data, evaluation, ranking, schema, sweep
from embodia.pipeline.keys import Keys
from embodia.pipeline.stages import Stages
from embodia.pipeline.sweep import Variant, stage_name
from embodia.pipeline.training import train_all, train_stage
from embodia.platform import progress, tracking
from embodia.platform.cluster import ranks
from embodia.platform.storage.files import is_remote, location
from embodia.platform.storage.output import claim, refuse_foreign
from embodia.policies import Exported, inference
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
    """The summary has the `stages` and the `ranking`. A dry run writes nothing and starts nothing."""
    if ranks.under_torchrun():
        raise InputError("`run` starts its own ranks with Ray. Under torchrun, use `embodia train`.")
    keys = Keys(name, overrides or {})
    variants, out = sweep.variants(keys), location(out or Path("runs") / keys.title)
    evaluations = check.open_evaluations(variants[0])
    refuse_foreign(out, "run")
    if variants[0].pipeline.export and is_remote(out):
        with keys.blaming("export"):
            raise InputError(f"it needs a disk. Remove it, and give `embodia export` the run in {out}.")
    with tempfile.TemporaryDirectory(prefix="embodia-") as scratch:
        places = _walk(stages := Stages(out, Path(scratch), dry_run), variants, evaluations)
    if not (dry_run or all(stage.reused for stage in stages.met.values())):
        with claim(out, "run", {}), tracking.run(keys.title, {**keys, "out": out}):
            places = _walk(stages := Stages(out), variants, evaluations)
    _tell(stages)
    if variants[0].pipeline.export and places and places[0].checkpoint:
        _warn_of_export_settings(places[0], evaluations)
    met = stages.met.values()
    summary = {
        "stages": [{"name": stage.name, "out": str(stage.out), "reused": stage.reused} for stage in met],
        "ranking": [place.summary() for place in places],
    }
    return StageResult(out, all(stage.reused for stage in met), summary)


def _walk(
    stages: Stages, variants: Sequence[Variant], evaluations: Mapping[str, Evaluate]
) -> list[ranking.Place]:
    """Pass over the stages in order, and return the ranking. It is empty while a stage is still missing."""
    prepared = data.prepare(stages, variants)
    for variant, datasets in zip(variants, prepared, strict=True):
        check.later_stages(variant, train_stage(variant, datasets), evaluations)
    runs = train_all(stages, variants, prepared)
    verdicts = {}
    for suite, stage in evaluations.items():
        name = stage_name("eval", suite) if len(evaluations) > 1 else "eval"
        verdict = evaluation.evaluate(stages, name, stage, runs)
        if verdict:
            verdicts[suite] = verdict
    trained = stages.acts or all(one.checkpoints for one in runs)
    places = ranking.rank(runs, verdicts) if trained and len(verdicts) == len(evaluations) else []
    wanted = variants[0].pipeline.export
    if wanted:
        _export(stages, wanted, places[0] if places else None)
    return places


def _export(stages: Stages, wanted: schema.Export, best: ranking.Place | None) -> None:
    checkpoint = best.checkpoint if best else None
    inputs = stable_dump(wanted) | {
        "format": Exported.model_fields["version"].default,
        "checkpoint": checkpoint.identity if checkpoint else "to come",
    }
    folder = stages.folders.take("export", "export", inputs)

    def make() -> None:
        assert checkpoint
        Export(checkpoint.path, wanted.to, wanted.embodiment).run(folder.path)

    stages.run("export", folder, folder.has_finished(Exported.FILE), make)


def _warn_of_export_settings(best: ranking.Place, evaluations: Mapping[str, Evaluate]) -> None:
    """Say so if the export would act with other inference settings than the job asks for."""
    assert best.checkpoint
    wanted = inference.inference_values(best.run.variant.recipe.policy)
    for stage in evaluations.values():
        wanted |= stage.policy_overrides
    changed = inference.changed_values(best.checkpoint.spec.kind, wanted)
    if changed:
        flags = [word for key, value in changed.items() for word in ("--set", f"{key}={json.dumps(value)}")]
        command = shlex.join(["embodia", "export", str(best.checkpoint.path), "OUT", *flags])
        progress.say(
            f"warning: The export has the checkpoint's own inference settings. For this job's, run: {command}"
        )


def _tell(stages: Stages) -> None:
    width = max(len(stage.name) for stage in stages.met.values())
    for stage in stages.met.values():
        verb = "is already in" if stage.reused else "is now in" if stages.acts else "would write"
        remark = f" ({stage.remark})" if stage.remark and not (stages.acts or stage.reused) else ""
        progress.say(f"{stage.name:<{width}}  {verb:<13} {stage.out}{remark}")
