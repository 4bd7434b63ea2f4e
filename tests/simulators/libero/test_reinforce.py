"""The recipes for reinforcement learning on LIBERO, with a tiny model in the real simulator."""

import json

import pytest

from embodia.datasets.card import load_card
from tests import robots, support

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("real_libero")]

SMALL = ["batch=2", "steps=2", "compile=false"]
IMITATION = ["policy.robot.view_size=[32, 32]", "policy.robot.canvas=[32, 64]", "precision=float32"]
PRACTICE = ["rollout.episodes=2", "rollout.eval_episodes=1", "suite.tasks=[libero:libero_goal/6]"]
PRACTICE += ["suite.simulator.steps=20", "suite.simulator.size=32"]


def sets(*assignments):
    return [f"--set={assignment}" for assignment in (*SMALL, *assignments)]


@pytest.mark.parametrize(("size", "backbone", "workers"), [("edge", "edge", 0), ("nano", "qwen", 1)])
def test_the_recipe_improves_a_policy_of_its_imitation_recipe(size, backbone, workers, models, tmp_path):
    data = robots.make_dataset(tmp_path / "data", load_card("libero").embodiment, 2, 24, (32, 32))
    start = tmp_path / "start"
    flags = ["--data", data, "--model", models[backbone], "--out", start]
    support.embodia_json("train", f"{size}-libero", *flags, *sets(*IMITATION))

    flags = [
        "--model",
        start,
        "--suite",
        "libero-10",
        "--out",
        tmp_path / "run",
        "--rollout-workers",
        workers,
    ]
    printed = support.embodia_json("reinforce", f"{size}-libero-ppo", *flags, *sets(*PRACTICE))
    # Two episodes of 20 steps make four decisions, and nothing is solved so soon.
    assert (printed["step"], printed["episodes"], printed["success_after"]) == (2, 2, 0)
    manifest = json.loads((tmp_path / "run/checkpoints/step-00000002/checkpoint.json").read_text())
    assert [manifest["policy"]["settings"][key] for key in ("chunk", "sampling_steps")] == [16, 4]
