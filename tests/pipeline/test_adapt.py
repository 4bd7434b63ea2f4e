"""The pipeline `adapt`, by the installed command with nothing mocked, at a tiny size."""

from pathlib import Path

import pytest

from tests import support

pytestmark = pytest.mark.slow

PRACTICE = ["steps=2", "batch=8", "rollout.episodes=2", "rollout.eval_episodes=1"]


def test_adapt_starts_from_the_stages_of_the_demo(tmp_path):
    keys = [f"--set={key}" for key in (*support.SHORT_DEMO, "train.workers=1", "eval.workers=1")]
    support.embodia_json("run", "demo", *keys, "--set=eval=null", cwd=tmp_path)
    keys += [f"--set=reinforce.set.{key}" for key in PRACTICE]
    printed = support.embodia_json("run", "adapt", *keys, cwd=tmp_path)
    folders = [str(Path(stage["out"]).relative_to(tmp_path / "runs")) for stage in printed["stages"]]
    assert folders == ["demo/record", "demo/ingest", "demo/train", "adapt/reinforce", "adapt/eval"]
    [row] = printed["ranking"]
    assert [row[key]["pushcube-bias"]["episodes"] for key in ("scores_before", "scores")] == [2, 2]
