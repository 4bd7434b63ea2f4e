"""RoboTwin's real task code, with the substitutes of stand_in/. Nothing here is a RoboTwin score."""

import json
import shutil

import numpy as np
import pytest

from embodia import simulators
from tests.simulators.robotwin.stand_in.install import edit
from tests.support import ROOT, embodia_json

pytestmark = pytest.mark.slow

TASK = "robotwin:stack_blocks_two"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    installed = ROOT / ".tools/robotwin"
    if not (installed / ".ready").exists():
        pytest.skip("run `make robotwin-stand-in` first")
    monkeypatch.setenv("EMBODIA_ROBOTWIN", str(tmp_path / "checkout"))
    monkeypatch.setenv("EMBODIA_ROBOTWIN_PYTHON", str(installed / "venv/bin/python"))
    return shutil.copytree(installed / "checkout", tmp_path / "checkout")


def rows(out):
    return [json.loads(line) for line in (out / "episodes.jsonl").read_text().splitlines()]


def test_record_ingest_replay_train_and_eval_run_through(checkout, tmp_path):
    raw, data, run = (tmp_path / name for name in ("raw", "data", "run"))
    embodia_json("record", TASK, raw, "--episodes", 1)
    assert embodia_json("ingest", raw, data)["episodes"] == 1

    suite = ("--suite", "robotwin", "--workers", 1, "--set", "videos=0")
    [score] = embodia_json("eval", "--replay", data, *suite, "--out", tmp_path / "replay")["scores"]
    assert (score["episodes"], score["successes"]) == (1, 1)

    small = ("model=tiny", "batch=2", "micro_batch=2", "compile=false", "precision=float32", "policy.chunk=8")
    small += ("policy.robot.view_size=[48, 64]", "policy.robot.canvas=[64, 64]", "policy.sampling_steps=2")
    overrides = [word for key in small for word in ("--set", key)]
    embodia_json(
        "train", "nano-robotwin", "--data", data, "--out", run, "--steps", 2, "--workers", 1, *overrides
    )

    edit(checkout / "task_config/_eval_step_limit.yml", {"stack_blocks_two": 10})
    embodia_json("eval", run, *suite, "--episodes", 1, "--out", tmp_path / "eval")
    found = rows(tmp_path / "eval")
    assert sorted((row["variation"], row["steps"], row["success"]) for row in found) == [
        ("clean", 10, False),
        ("randomised", 10, False),
    ]
    assert all(
        100_000 <= row["scene_seed"] < 100_050 and "green block" in row["instruction"] for row in found
    )


def test_a_scene_depends_on_its_seed_and_variation_alone(checkout):
    twin = simulators.create(TASK)

    def picture(seed, variation):
        scene = twin.start([seed], variation)
        scene.step([0], scene.observe([0])[0].state[None] + 0.1)
        return scene.instructions, scene.observe([0])[0].pictures["head_camera"]

    try:
        (text, first), (_, randomised), (same_text, again) = (
            picture(0, variation) for variation in ("clean", "randomised", "clean")
        )
    finally:
        twin.close()
    assert (text, first.tolist()) == (same_text, again.tolist())
    assert np.abs(first.astype(int) - randomised).mean() > 20
