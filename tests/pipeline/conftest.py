"""Real stages on a toy robot. Ranks and workers run in this process, and no cluster may start."""

import contextlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from embodia import simulators
from embodia.eval import report
from embodia.eval.workers import Block
from embodia.pipeline import running as pipeline
from embodia.platform import cluster, tracking
from embodia.platform.config import settings
from embodia.rollout import workers
from embodia.stages.ingest import converting
from embodia.stages.train import launching
from embodia.training import loop
from tests.datasets.helpers import write_aloha
from tests.eval import toy

CARD = """\
format: aloha
robot: point
fps: 20
cameras: [{name: eye, source: observations/images/cam_high}]
state: [{name: x, size: 1, meaning: position, unit: m, source: observations/qpos}]
action: [{name: x, size: 1, meaning: position, unit: m, source: action}]
"""
RECIPE = """\
model: model
policy: {chunk: 4, robot: {canvas: [32, 32]}, sampling_steps: 1, prompt_cache_gib: 0}
data: {held_out: 0.3}
optimizer: {lr: 1e-3, ema: false}
batch: 2
steps: 1
precision: float32
compile: false
held_out_windows: 1
"""
PIPELINE = """\
data:
  line:
    source: recordings
    card: card.yaml
train:
  recipe: recipe.yaml
eval:
  suite: suite.yaml
"""


@pytest.fixture
def job(tmp_path, monkeypatch, models, one_rank):
    folder, done = tmp_path / "my job [1]", SimpleNamespace(converted=[], steps=[], played=[])
    for number in range(3):
        write_aloha(folder / f"recordings/episode_{number}.hdf5", seed=number)
    suite = 'tasks: ["toy:line"]\nepisodes: 5\nvideos: 0\n'
    for name, text in {"card": CARD, "recipe": RECIPE, "job": PIPELINE, "suite": suite}.items():
        (folder / f"{name}.yaml").write_text(text)
    (folder / "model").symlink_to(models["qwen"])

    class InProcess:
        size = 1

        def __init__(self, build, *_, **__):
            self.worker, self.close = build(), lambda: None

        def run(self, jobs, key=None, wanted=None):
            for one in jobs:
                done.played += one.seeds if isinstance(one, Block) else []
                yield one, self.worker(one)

    def launch(its, *_, **__):
        loop.train(its)
        done.steps.append(its.recipe.steps)

    def spread(converter, jobs, workers):
        done.converted += [Path(one.name).stem for one in jobs]
        return map(converter, jobs)

    def run(*assignments, out=tmp_path / "out", **options):
        for record in vars(done).values():
            record.clear()
        overrides = settings.parse_overrides(assignments)
        return pipeline.run(folder / "job.yaml", out, overrides=overrides, **options).summary

    def ran(*assignments, **options):
        """The folders that were written. A dry run must foretell them, unless it is `unsure`."""
        unsure, foretold = options.pop("unsure", False), run(*assignments, dry_run=True, **options)["stages"]
        stages = run(*assignments, **options)["stages"]
        assert unsure or stages == foretold
        return [Path(stage["out"]).name for stage in stages if not stage["reused"]]

    def edit(name, old, new):
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "connect", lambda: pytest.fail("a cluster was started"))
    monkeypatch.setattr(cluster, "count", lambda resource: int(resource == "CPU"))
    monkeypatch.setattr(tracking, "run", lambda *_, **__: contextlib.nullcontext(mock.MagicMock(id=None)))
    monkeypatch.setattr(workers, "WorkerPool", InProcess)
    monkeypatch.setattr(report, "write", lambda out, *_: (out / report.REPORT).touch())
    monkeypatch.setattr(report, "write_errors", lambda out, *_: (out / report.REPORT).touch())
    monkeypatch.setattr(simulators, "create", toy.Simulator)
    monkeypatch.setattr(launching, "with_ray", launch)
    monkeypatch.setattr(launching, "in_this_process", launch)
    monkeypatch.setattr(converting, "spread", spread)
    return SimpleNamespace(folder=folder, out=tmp_path / "out", run=run, ran=ran, edit=edit, done=done)
