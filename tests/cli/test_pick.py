"""The pipeline `pick`, whole and unmocked."""

import json

import pytest

from tests import support


@pytest.mark.slow
def test_the_pipeline_pick_learns_to_grasp(tmp_path):
    support.embodia_json("run", "pick", "--out", tmp_path)
    untrained, trained = json.loads((tmp_path / "eval/results.json").read_text())["scores"]
    assert (untrained["step"], trained["episodes"]) == (0, 100)
    assert untrained["successes"] <= 5
    assert trained["successes"] >= 50
