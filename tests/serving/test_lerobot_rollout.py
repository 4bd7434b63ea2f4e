"""An export in LeRobot's own `lerobot-rollout`, on a mock arm, and the ranges that such a folder gives us."""

import sys

import numpy as np
import pytest

import embodia
from embodia.checkpoints.resolve import resolve_stored
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION
from embodia.embodiment import Camera
from embodia.lineage import profiles
from embodia.policies.cosmos3.transforms.prompt import SEVERAL_VIEWS
from embodia.stages.export import Export
from tests import robots, support
from tests.policies.lerobot import shrunken

pytestmark = pytest.mark.slow

KEYS = [f"joint{number}.pos" for number in range(8)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    arm = robots.DROID.model_copy(update={"cameras": (Camera(name="front"),)})
    return robots.make_dataset(tmp_path_factory.mktemp("data") / "arm", arm, 4, 24, shrunken.SIZE)


def exported_act(folder, data):
    job = shrunken.job(folder / "run", [data], "act", shrunken.ACT, data__held_out=0)
    return Export(support.train(job)).run(folder / "export").out


def roll_out(export, monkeypatch):
    """Run LeRobot's command for a second, and return its first command with the observation before it."""
    from lerobot.scripts.lerobot_rollout import rollout

    from tests.mock_arm import MockArm

    robot = ["--robot.type=mock_arm", f"--robot.keys={KEYS}", "--robot.start=0.5"]
    task = ["--task=fold the towel", "--fps=15", "--duration=1", "--device=cpu", "--play_sounds=false"]
    monkeypatch.setattr(
        sys, "argv", ["rollout", "--strategy.type=base", f"--policy.path={export}", *robot, *task]
    )
    monkeypatch.setattr("signal.signal", lambda *_: None)
    rollout()
    arm = MockArm.built[-1]
    return np.array([arm.commands[0][key] for key in KEYS]), MockArm(arm.config).get_observation()


def test_lerobot_drives_an_arm_with_an_exported_act_as_we_would(one_rank, data, tmp_path, monkeypatch):
    export = exported_act(tmp_path, data)
    command, sensed = roll_out(export, monkeypatch)
    observation = {"observation/front": sensed["front"], "observation/state": np.full(8, 0.5)}
    assert command == pytest.approx(
        embodia.load_policy(export).act(observation, "fold the towel")[0], abs=1e-4
    )


def test_lerobot_drives_an_arm_with_an_exported_cosmos3(one_rank, models, data, tmp_path, monkeypatch):
    keys = {"policy__robot": {"framing": SEVERAL_VIEWS}, "steps": 1, "batch": 1}
    run = support.train(support.job(tmp_path / "run", models["qwen"], [data], **keys))
    command, _ = roll_out(Export(run, to="lerobot").run(tmp_path / "export").out, monkeypatch)
    assert np.isfinite(command).all() and (command != 0.5).all()


def test_an_export_keeps_its_profile_and_a_foreign_folder_gives_its_ranges(one_rank, data, tmp_path):
    export = exported_act(tmp_path, data)
    highest = Dataset(data).rows[ACTION].max(axis=0)
    ours = profiles.of_policy(resolve_stored(str(export)), 0)
    assert ours.action.high == pytest.approx(highest) and ours.max_step
    (export / "embodia.json").unlink()
    foreign = profiles.of_policy(resolve_stored(str(export), card=str(data)), 0)
    assert foreign.action.high == pytest.approx(highest) and foreign.max_step is None
