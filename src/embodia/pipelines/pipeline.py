"""A whole job, from one YAML file: the files in pipelines/."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from embodia.datasets.card import load_card
from embodia.errors import InputError
from embodia.eval.arena import Arena
from embodia.eval.suite import Suite
from embodia.pipelines.evaluate import evaluate
from embodia.pipelines.ingest import ingest
from embodia.pipelines.output import StageResult
from embodia.pipelines.record import demonstrator, record, seeds_within_reach
from embodia.pipelines.train import train
from embodia.platform import settings, tracking
from embodia.platform.files import location
from embodia.schema import Schema
from embodia.training.recipe import Recipe


class RecordStage(Schema):
    task: str
    episodes: PositiveInt
    seed: NonNegativeInt = 0


class IngestStage(Schema):
    source: str | None = None  # by default, what `record` made
    card: str | None = None


class TrainStage(Schema):
    recipe: str
    workers: PositiveInt | None = None
    nodes: PositiveInt | None = None
    gpus_per_node: PositiveInt | None = None
    set: dict[str, Any] = Field(default_factory=dict)  # keys of the recipe


class EvalStage(Schema):
    suite: str
    workers: PositiveInt | None = None
    select: bool = False
    set: dict[str, Any] = Field(default_factory=dict)  # keys of the suite


class Pipeline(Schema):
    record: RecordStage | None = None
    ingest: IngestStage = IngestStage()
    train: TrainStage
    eval: EvalStage | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.record is None) == (self.ingest.source is None):
            raise ValueError("give either a `record` stage or `ingest.source`, and not both")
        return self


def run(
    name: str, out: str | Path | None, *, dry_run: bool = False, overrides: Mapping[str, Any] | None = None
) -> dict[str, StageResult]:
    """Runs the stages in order, each in a folder of its name. A dry run stops after the checks."""
    pipeline = settings.load("pipeline", name, Pipeline, overrides)
    out = location(out or Path("runs") / Path(name).stem)
    _check(pipeline, name)
    stages = _stages(pipeline, out)
    if dry_run:
        return {stage: StageResult(out / stage, reused=False) for stage in stages}
    with tracking.run(Path(name).stem, pipeline.model_dump() | {"out": out}):
        return {stage: start() for stage, start in stages.items()}


def _check(pipeline: Pipeline, name: str) -> None:
    """A mistake in the last stage should not wait for the first to finish."""
    if pipeline.record:
        demonstrator(pipeline.record.task)
    if pipeline.ingest.card:
        load_card(pipeline.ingest.card)
    settings.load("recipe", pipeline.train.recipe, Recipe, tracking.flatten(pipeline.train.set))
    if not pipeline.eval:
        return
    suite = settings.load("suite", pipeline.eval.suite, Suite, tracking.flatten(pipeline.eval.set))
    Arena.open(suite)
    if pipeline.record:
        shown = seeds_within_reach(pipeline.record.episodes, pipeline.record.seed)
        if shown.start < suite.seeds.stop and suite.seeds.start < shown.stop:
            raise InputError(
                f"The pipeline {name} would evaluate on seeds that its demonstrations may use. "
                f"Move the suite's with --set eval.set.seed={shown.stop}."
            )


def _stages(pipeline: Pipeline, out: Path) -> dict[str, Callable[[], StageResult]]:
    stages: dict[str, Callable[[], StageResult]] = {}
    if wanted := pipeline.record:
        stages["record"] = partial(
            record, wanted.task, out / "record", episodes=wanted.episodes, seed=wanted.seed
        )
    stages["ingest"] = partial(
        ingest, pipeline.ingest.source or out / "record", out / "ingest", card=pipeline.ingest.card
    )
    stages["train"] = partial(
        train,
        pipeline.train.recipe,
        [out / "ingest"],
        out / "train",
        workers=pipeline.train.workers,
        nodes=pipeline.train.nodes,
        gpus_per_node=pipeline.train.gpus_per_node,
        overrides=tracking.flatten(pipeline.train.set),
    )
    if pipeline.eval:
        stages["eval"] = partial(
            evaluate,
            [out / "train"],
            pipeline.eval.suite,
            out / "eval",
            workers=pipeline.eval.workers,
            select=pipeline.eval.select,
            overrides=tracking.flatten(pipeline.eval.set),
        )
    return stages
