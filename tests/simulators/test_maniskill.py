import json
import subprocess
import sys

import h5py
import numpy as np
import pytest

from embodia import simulators
from embodia.errors import InputError
from embodia.simulators import vulkan


@pytest.fixture(scope="module")
def simulator():
    return simulators.create("maniskill:PushCube-v1")


def test_a_policy_senses_what_maniskills_own_recorder_stored_and_nothing_else(simulator, tmp_path):
    assert simulator.record([7], tmp_path, "one") == 1
    assert json.loads((tmp_path / "one.json").read_text())["episodes"][0]["episode_seed"] == 7
    with h5py.File(tmp_path / "one.h5") as file:
        actions, joints, pictures = (
            file[f"traj_0/{key}"][:]
            for key in ("actions", "obs/agent/qpos", "obs/sensor_data/base_camera/rgb")
        )
    asked = []

    def replay(situations):
        asked.extend(situations)
        return actions[None, situations[0].step : situations[0].step + 4]

    list(simulator.run([3], lambda _: np.full((1, 50, 4), -0.5), 0, ()))  # an earlier episode leaves no trace
    (outcome,) = simulator.run([7], replay, 1, ())
    assert (outcome.success, outcome.steps, outcome.film) == (True, len(actions), [])
    assert [situation.step for situation in asked] == list(range(0, len(actions), 4))
    for situation in asked:
        for step, observation in zip(
            (max(situation.step - 1, 0), situation.step), situation.history, strict=True
        ):
            np.testing.assert_array_equal(observation.state, joints[step])
            np.testing.assert_array_equal(observation.pictures["base_camera"], pictures[step])


def test_an_idle_policy_fails_at_the_step_limit(simulator):
    (outcome,) = simulator.run([0], lambda _: np.zeros((1, 25, 4)), 0, {0})
    assert (outcome.success, outcome.steps, len(outcome.film)) == (False, 50, 51)


def test_it_renders_after_the_systems_ffmpeg_was_loaded():
    script = "import ctypes.util; ctypes.CDLL(ctypes.util.find_library('avfilter'))\n"
    script += f"from embodia.simulators import vulkan; vulkan.select()\n{vulkan._RENDER}"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_without_a_driver_the_message_has_the_line_to_run(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    monkeypatch.setattr(vulkan, "_prefixes", lambda: (tmp_path, tmp_path))
    with pytest.raises(InputError, match=r"-m embodia.simulators.vulkan"):
        vulkan.select.__wrapped__()
