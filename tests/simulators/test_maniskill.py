import json
import subprocess
import sys
from contextlib import closing

import h5py
import numpy as np
import pytest

from embodia import simulators
from embodia.datasets.card import load_card
from embodia.datasets.readers.maniskill import ManiSkillReader
from embodia.embodiment import width
from embodia.errors import InputError
from embodia.platform.storage import Source
from embodia.rollout import loop as rollout
from embodia.rollout.disturbances import Conditions
from embodia.simulators import Status, vulkan
from embodia.simulators.maniskill.experts import EXPERTS

NOMINAL = Conditions("nominal")


@pytest.fixture(scope="module")
def simulator():
    return simulators.create("maniskill:PickCube-v1", {"gpu_physics": False})


def play(simulator, seeds, act, **options):
    return rollout.collect(simulator.start(seeds, "nominal"), act, seeds=seeds, conditions=NOMINAL, **options)


def test_a_policy_senses_what_maniskills_own_recorder_stored_and_nothing_else(simulator, tmp_path):
    assert simulator.record([7], tmp_path, "one") == 1
    assert json.loads((tmp_path / "one.json").read_text())["episodes"][0]["episode_seed"] == 7
    with h5py.File(tmp_path / "one.h5") as file:
        actions, joints, pictures = (
            file[f"traj_0/{key}"][:]
            for key in ("actions", "obs/agent/qpos", "obs/sensor_data/base_camera/rgb")
        )
    assert (pictures[0, ..., 1] > 2.0 * pictures[0, ..., 0] + 50).sum() > 10  # the green goal is shown
    asked = []

    def replay(situations):
        asked.append(situations[-1])
        return [actions[situation.step : situation.step + 4] for situation in situations]

    play(simulator, [3, 4], lambda _: np.full((2, 50, 4), -0.5))  # earlier episodes leave no trace
    _, episode = play(simulator, [3, 7], replay, past=1)
    assert episode.first_success == len(actions)
    assert [situation.step for situation in asked] == [*range(0, len(actions), 4), len(actions)]
    for situation in asked:
        for step, observation in zip(
            (max(situation.step - 1, 0), situation.step), situation.history, strict=True
        ):
            np.testing.assert_array_equal(observation.state, joints[step])
            np.testing.assert_array_equal(observation.pictures["base_camera"], pictures[step])


def test_an_idle_policy_fails_at_the_step_limit(simulator):
    (episode,) = play(simulator, [0], lambda _: np.zeros((1, 25, 4)))
    assert (episode.first_success, len(episode.actions)) == (None, 50)
    assert episode.truncated


@pytest.mark.parametrize("name", ["maniskill", "maniskill-droid"])
def test_the_time_limit_truncates_and_the_last_state_can_be_observed(name):
    with closing(simulators.create(f"{name}:PushCube-v1", {"gpu_physics": False, "steps": 3})) as simulator:
        actions = np.full((3, 1, width(simulator.embodiment.action)), 0.3, np.float32)
        scenes = simulator.start([0], "nominal")
        statuses = [scenes.step([0], action)[0] for action in actions]
        [last] = scenes.observe([0])
        [episode] = play(simulator, [0], lambda _: actions.swapaxes(0, 1), keep_observations=True)
    assert statuses == [Status(False, False), Status(False, False), Status(False, True, truncated=True)]
    assert episode.final_observation.step == 3
    [final] = episode.final_observation.history
    np.testing.assert_equal(vars(final), vars(last))
    assert not np.allclose(final.state, episode.observations[0].history[0].state)


def test_a_solved_episode_goes_on_so_its_end_is_a_truncation_too(simulator):
    scenes = simulator.start([7], "nominal")
    expert = simulator._expert(simulator._envs[0], 7)
    *earlier, last = [scenes.step([0], next(expert)[None])[0] for _ in range(50)]
    assert Status(success=True, over=False) in earlier
    assert last == Status(success=True, over=True, truncated=True)


@pytest.mark.parametrize("variation", ["camera", "light", "colour"])
def test_a_variation_changes_the_picture_by_the_seed_alone_and_leaves_no_trace(simulator, variation):
    def last(seeds, name):
        return simulator.start(seeds, name).observe([len(seeds) - 1])[0]

    seen = [last([1], "nominal"), last([1], variation), last([0, 1], variation), last([1], "nominal")]
    before, varied, again, after = (one.pictures["base_camera"].astype(int) for one in seen)
    assert np.abs(varied - before).mean() > 3
    np.testing.assert_array_equal(seen[1].state, seen[0].state)
    np.testing.assert_array_equal(again, varied)
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize(
    "task", [f"{name}:{task}" for name in ("maniskill", "maniskill-droid") for task in EXPERTS]
)
def test_the_experts_solve_their_tasks(task):
    simulator = simulators.create(task)
    env = simulator._make()
    for seed in range(2):
        env.reset(seed=seed)
        steps = (env.step(action) for action in simulator._expert(env, seed))
        assert next(info["success"] for *_, late, info in steps if late or info["success"])


def test_droids_recordings_and_simulator_agree_with_droids_card(tmp_path):
    simulator = simulators.create("maniskill-droid:PickCube-v1", {"gpu_physics": False})
    assert simulator.record([2], tmp_path, "one") == 1
    reader = ManiSkillReader(Source(str(tmp_path)))
    with reader.open(next(reader.episodes())) as recording:
        card = reader.usual_card(recording)
        columns = card.columns(recording.numbers)
    assert card.embodiment == simulator.embodiment == load_card("droid").embodiment
    assert recording.episode_id == "maniskill-droid:PickCube-v1/nominal/2"
    actions, states = columns["action"], columns["observation.state"]
    assert [actions[0, 7], actions[-1, 7], states[0, 7]] == pytest.approx([0, 1, 0], abs=1e-6)
    assert states[-1, 7] == pytest.approx(0.5, abs=0.1)  # a cube of 4 cm in a hand that opens to 8
    scenes = simulator.start([2], "nominal")
    assert [scenes.step([0], action[None])[0].success for action in actions[:-1]][-1] is False
    np.testing.assert_allclose(scenes.observe([0])[0].state, states[-1], atol=1e-4)
    assert scenes.step([0], actions[-1:])[0].success


def test_any_registered_task_runs_with_its_own_robots():
    simulator = simulators.create("maniskill:TwoRobotPickCube", {"steps": 3})
    robot = simulator.embodiment
    assert (robot.state[0].size, robot.action[0].size, len(robot.cameras)) == (2 * 9, 2 * 8, 3)
    (episode,) = play(simulator, [0], lambda _: np.zeros((1, 9, 16)))
    assert len(episode.actions) == 3


@pytest.mark.parametrize(
    ("task", "message"), [("PickSingleYCB-v1", "download_asset PickSingleYCB"), ("Empty-v1", "no success")]
)
def test_a_task_that_cannot_be_scored_says_why(task, message):
    try:
        _ = simulators.create(f"maniskill:{task}").embodiment
    except InputError as error:
        assert message in str(error)
    else:
        assert task == "PickSingleYCB-v1"
        pytest.skip("its assets are installed")


_ON_A_GPU = """
import numpy as np
from embodia import simulators
simulator = simulators.create("maniskill:PushCube-v1")
assert simulator.setup().backend == "gpu"
def run(variation):
    scenes = simulator.start([5, 6, 7], variation)
    for _ in range(50):
        statuses = scenes.step([0, 2], np.full((2, 4), -0.1, np.float32))
    assert [status.over and status.truncated for status in statuses] == [True, True]
    return np.array([seen.pictures["base_camera"] for seen in scenes.observe([0, 2])])
first = run("nominal")
assert first.shape == (2, 128, 128, 3) and (first[0] != first[1]).any()
assert all((run(name)[1] != first[1]).any() for name in ("camera", "light", "colour"))
assert (run("nominal") == first).all()
"""


@pytest.mark.gpu
def test_a_block_on_a_gpu_is_one_environment_and_repeats_exactly():
    """In a process of its own, because PhysX must be given the GPU before it is first used."""
    assert subprocess.run([sys.executable, "-c", _ON_A_GPU], check=False).returncode == 0


def test_it_renders_after_the_systems_ffmpeg_and_egl_were_loaded():
    script = "import ctypes.util\n"
    script += "for name in ('avfilter', 'EGL_mesa'): ctypes.CDLL(ctypes.util.find_library(name))\n"
    script += f"from embodia.simulators import vulkan; vulkan.select()\n{vulkan._RENDER_PROBE}"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.slow
def test_it_leaves_mujoco_and_its_opengl_unloaded(tmp_path):
    (tmp_path / "mujoco.py").write_text("raise SystemExit('MuJoCo was imported')")
    script = "from embodia.simulators.maniskill import environment; environment.make('PushCube-v1')"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == 0


def test_without_a_driver_the_message_has_the_line_to_run(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    monkeypatch.setattr(vulkan, "_prefixes", lambda: (tmp_path, tmp_path))
    with pytest.raises(InputError, match=r"-m embodia.simulators.vulkan"):
        vulkan.select.__wrapped__()
