"""The stage `reinforce` of a pipeline, and stages that are borrowed from another job."""

import json
import re
from pathlib import Path

import pytest

from embodia.errors import InputError
from embodia.stages.reinforce import Reinforce
from tests import support
from tests.datasets.helpers import contents

RECIPE = """\
objective: {type: ppo, epochs: 1}
rollout: {episodes: 1, eval_episodes: 0, overlap: false}
optimizer: {lr: 1e-3}
batch: 2
steps: 1
compile: false
"""
SECTION = """\
reinforce:
  recipe: ppo.yaml
  suite: suite.yaml
  rollout_workers: 0
"""
FIRST = "checkpoints/step-00000001"


@pytest.fixture
def job(job):
    (job.folder / "ppo.yaml").write_text(RECIPE)
    job.edit("job.yaml", "eval:\n", f"{SECTION}eval:\n")
    job.edit("suite.yaml", "episodes: 5", "episodes: 1")
    return job


def scored(folder):
    scores = json.loads((folder / "results.json").read_text())["scores"]
    return sorted(str(Path(score["checkpoint"]).relative_to(folder.parent)) for score in scores)


@pytest.mark.slow
def test_practice_is_compared_with_its_start_and_repeated_only_for_a_change(job, monkeypatch):
    assert job.ran() == ["ingest", "train", "reinforce", "eval"]
    assert scored(job.out / "eval") == [f"reinforce/{FIRST}", f"train/{FIRST}"]
    assert job.ran("reinforce.set.micro_batch=1", "reinforce.set.suite.episodes=7") == []

    assert (job.ran("reinforce.set.steps=2"), len(job.done.played)) == (["reinforce", "eval-2"], 1)
    assert [start["step"] for start in support.events(job.out / "reinforce", "started")] == [0, 1]

    for change in ("reinforce.set.suite.variations=[dark]", "train.set.policy.execute=2", "train.set.seed=1"):
        stage = job.run(change, dry_run=True)["stages"][2]
        assert (stage["out"], stage["reused"]) == (str(job.out / "reinforce-2"), False)

    really_run = Reinforce.run

    def diverging(stage, out):
        if stage.recipe.seed == 2:
            raise InputError("It diverged.")
        return really_run(stage, out)

    monkeypatch.setattr(Reinforce, "run", diverging)
    job.out.rename(moved := job.out.with_name("moved"))
    summary = job.run("reinforce.set.seed=[0, 1, 2]", out=moved)
    written = [stage["name"] for stage in summary["stages"] if not stage["reused"]]
    assert written == ["reinforce-seed=1", "reinforce-seed=2", "eval"]
    assert scored(moved / "eval-3") == [f"reinforce-seed=1/{FIRST}", f"reinforce/{FIRST}", f"train/{FIRST}"]
    rows = {row["name"]: row for row in summary["ranking"]}
    assert [rows[f"seed={seed}"]["failure"] for seed in range(3)] == [None, None, "It diverged."]
    assert rows["seed=1"]["scores_before"]["suite"]["episodes"] == 1


@pytest.mark.slow
def test_another_jobs_finished_stages_are_borrowed_and_left_as_they_are(job, tmp_path):
    job.run("reinforce=null", out=tmp_path / "other")
    before = contents(tmp_path / "other")
    stages = job.run("reuse=other")["stages"]
    folders = [str(Path(stage["out"]).relative_to(tmp_path)) for stage in stages]
    assert folders == ["other/ingest", "other/train", "out/reinforce", "out/eval"]
    longer = job.run("reuse=[missing, other]", "train.set.steps=2", dry_run=True)["stages"]
    assert [stage["out"] for stage in longer[:2]] == [str(tmp_path / "other/ingest"), str(job.out / "train")]
    assert contents(tmp_path / "other") == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ppo.yaml", "recipe.yaml", "line 8: reinforce.recipe: .* is for `embodia train`"),
        ("recipe.yaml", "ppo.yaml", "line 6: train.recipe: .* is for reinforcement learning"),
        ("eval:\n  suite: suite.yaml\n", "", ".*`reinforce` needs an `eval.suite`"),
        ("rollout_workers: 0", "set: {objective.nose: 1}", "line 10: objective.nose: .*Did you mean 'noise'"),
        ("rollout_workers: 0", "set: {suite.taks: []}", "line 10: taks: .*Did you mean 'tasks'"),
        ("rollout_workers: 0", "set: {policy.chunk: 8}", "line 7: reinforce: .*cannot change policy.chunk"),
        ("rollout_workers: 0", "set: {suite.variations: [drak]}", "line 7: reinforce: .*mean 'dark'"),
        ("rollout_workers: 0", "workers: 3", "line 7: reinforce: A batch of 2 is too small"),
        ("rollout_workers: 0", "set: {memory_gib: 1e-4}", "line 7: reinforce: This machine is too small"),
        ("eval:\n", "eval:\n  set: {seed: 100000000}\n", "line 12: eval.set.seed: .*practises on the seeds"),
    ],
    ids=lambda value: value.strip()[:30],
)
def test_a_mistake_is_told_with_its_line_before_the_first_stage(job, old, new, message):
    job.edit("job.yaml", old, new)
    with pytest.raises(InputError, match=f"^{re.escape(str(job.folder))}/job.yaml(, )?{message}"):
        job.run()
    assert not job.out.exists()
