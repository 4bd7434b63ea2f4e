"""The real Isaac Lab, which `make isaaclab` installs, runs the example task and variants of it."""

import json
import subprocess
from contextlib import closing

import h5py
import numpy as np
import pytest
from scipy.stats import binomtest

from embodia import simulators
from embodia.datasets.dataset import Dataset
from embodia.errors import InputError
from embodia.simulators.isaaclab import IsaacLab, installation
from embodia.simulators.isaaclab.__main__ import card_text
from tests import support

pytestmark = pytest.mark.slow

TASK = "isaaclab:examples/isaac_lab/lift_cube.py:LiftCube"
SUITE = "examples/isaac_lab/suite.yaml"
VARIANTS = "isaaclab:tests.simulators.isaac_lab.variants"
STILL = np.float32([[0, 0, 0, 1]])
SEED = 7


@pytest.fixture(scope="module", autouse=True)
def in_the_checkout():
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(support.ROOT)
        yield


@pytest.fixture(scope="module")
def simulator(in_the_checkout):
    with closing(simulators.create(TASK)) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def own_recording(in_the_checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_recording")
    script = "tests.simulators.isaac_lab.own_recorder"
    subprocess.run([installation.find().python, "-m", script, folder, str(SEED)], check=True, timeout=900)
    return folder / "dataset.hdf5"


def play(simulator, seeds):
    """Each seed's states and pictures, under actions that knock the cube about."""
    scenes = simulator.start(seeds, "nominal")
    episodes = range(len(seeds))
    seen = [scenes.observe(episodes)]
    for step in range(6):
        sideways = [np.random.default_rng([seed, step]).uniform(-1, 1) for seed in seeds]
        scenes.step(episodes, np.float32([[0, y, -1, 3 - step] for y in sideways]))
        seen.append(scenes.observe(episodes))
    return {
        seed: np.concatenate([np.append(row[index].state, row[index].pictures["front"]) for row in seen])
        for index, seed in enumerate(seeds)
    }


def test_an_episode_depends_on_neither_its_place_nor_earlier_ones(simulator):
    first = play(simulator, list(range(10)))
    simulator.start([50], "nominal").observe([0])  # with no step since, a picture could be an old one
    again = play(simulator, [9, 3, 2**31 + 77, 0])
    for seed in (9, 3, 0):
        np.testing.assert_array_equal(again[seed], first[seed])
    assert not np.array_equal(first[0], first[1])


def test_the_same_actions_give_what_isaac_lab_itself_recorded(simulator, own_recording):
    with h5py.File(own_recording) as file:
        demo = file["data/demo_0"]
        assert demo.attrs["success"]
        actions, joints, pictures = (demo[name][:] for name in ("actions", "obs/joint_pos", "obs/front"))
    scenes = simulator.start([1, 2, SEED], "nominal")
    statuses = []
    for action, state, picture in zip(actions, joints, pictures, strict=True):
        [observation] = scenes.observe([2])
        np.testing.assert_allclose(observation.state, state, atol=1e-6)
        np.testing.assert_array_equal(observation.pictures["front"], picture)
        statuses += scenes.step([2], action[None])
    *earlier, last = statuses
    assert not any(status.over or status.success or status.reward for status in earlier)
    assert (last.success, last.over, last.truncated, last.reward) == (True, True, False, pytest.approx(1))
    fingers = scenes.observe([2])[0].state[3:]
    assert np.abs(fingers).max() < 0.01  # they still hold the cube, where a reset would have opened them


def test_an_episode_is_truncated_at_the_tasks_limit(simulator):
    scenes = simulator.start([0], "nominal")
    statuses = [scenes.step([0], STILL)[0] for _ in range(20)]
    assert [(status.over, status.truncated) for status in statuses] == [(False, False)] * 19 + [(True, True)]


def test_isaac_labs_own_recording_fits_the_simulator_with_the_printed_card(
    simulator, own_recording, tmp_path
):
    card = tmp_path / "card.yaml"
    card.write_text(card_text(simulator.description))
    summary = support.embodia_json(
        "ingest", own_recording, tmp_path / "data", "--card", card, "--task", "lift"
    )
    assert Dataset(tmp_path / "data").embodiment == simulator.embodiment
    assert any("xyzw" in note for note in summary["notes"])
    with h5py.File(own_recording) as file:  # the cube starts unturned
        assert file["data/demo_0/initial_state/rigid_object/cube/root_pose"][0, 3:].tolist() == [0, 0, 0, 1]
    support.embodia_json("ingest", own_recording, tmp_path / "plain", "--task", "lift")
    assert Dataset(tmp_path / "plain").embodiment.fps == 10


def test_a_task_without_camera_or_success_runs_once_its_success_is_named():
    options = {"success": "time_out", "steps": 3, "overrides": "env.actions.hand.scale=0.2"}
    with closing(simulators.create(f"{VARIANTS}:FromState", options)) as simulator:
        assert simulator.setup().block_size == 1  # each scene of a batch would have a mass of its own
        embodiment = simulator.embodiment
        assert [(part.size, part.unit) for part in embodiment.state] == [
            (3, "m from the default"),
            (3, "unknown"),
        ]
        assert embodiment.action[0].unit == "0.2 m from the default"
        scenes = simulator.start([0], "nominal")
        statuses = [scenes.step([0], np.float32([[0, 0.5, 0, 1]]))[0] for _ in range(3)]
        [observation] = scenes.observe([0])
    assert [(status.success, status.reward) for status in statuses] == [(False, None)] * 2 + [(True, None)]
    assert observation.state[[1, 5]] == pytest.approx([0.5 * 0.2, 0.025], abs=0.005)
    red, green, _ = observation.pictures["viewer"].astype(int).transpose(2, 0, 1)
    assert (red > green + 100).sum() > 20  # the cube is in view


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (f"{VARIANTS}:FromState", "simulator.success=TERM. Choose from: time_out"),
        (f"{VARIANTS}:Broken", r"variants.py, line \d+.*colour"),
        (f"{VARIANTS}:FromStat", "Did you mean 'FromState'"),
        ("isaaclab:no_such_module:Task", "No module named 'no_such_module'"),
        ("isaaclab:Isaac-Cartpole-Direct", "manager-based"),
        ("isaaclab:IsaacContrib-Lift-Cube-Franka", "needs Isaac Sim"),
    ],
)
def test_a_task_that_cannot_run_is_explained(task, message):
    with closing(simulators.create(task)) as simulator, pytest.raises(InputError, match=message):
        _ = simulator.embodiment


def test_a_mistyped_override_is_refused():
    simulator = simulators.create(TASK, {"overrides": "env.scene.camera.widht=128"})
    with closing(simulator), pytest.raises(InputError, match=r"no key 'env\.scene\.camera\.widht'.* width"):
        _ = simulator.embodiment


def test_doctor_names_the_version():
    assert "isaaclab 3." in IsaacLab.check_installation()


def test_a_policy_trained_on_demonstrations_beats_its_untrained_self(tmp_path):
    raw, data, run = (tmp_path / name for name in ("raw", "data", "run"))
    support.embodia_json("record", TASK, raw, "--episodes", 150)
    support.embodia_json("ingest", raw, data)
    replay = ["--replay", data, "--episodes", 5, "--out", tmp_path / "replay"]
    assert support.embodia_json("eval", "--suite", SUITE, *replay)["scores"][0]["successes"] == 5
    support.embodia_json("train", "tiny", "--data", data, "--out", run, "--steps", 500)
    support.embodia_json("eval", run, "--suite", SUITE, "--out", tmp_path / "eval")
    assert_training_helped(tmp_path / "eval")


def assert_training_helped(results):
    """By the product's verdict, and by SciPy's exact McNemar test on the episodes."""
    untrained = json.loads((results / "results.json").read_text())["ranking"][-1]
    assert (untrained["step"], untrained["verdict"]) == (0, "worse")
    rows = list(map(json.loads, (results / "episodes.jsonl").read_text().splitlines()))
    assert min(row["seed"] for row in rows) >= 1_000_000  # the demonstrations' count up from 0
    before, after = (
        {row["seed"] for row in rows if row["step"] == step and row["success"]} for step in (0, 500)
    )
    assert binomtest(len(after - before), len(after ^ before), alternative="greater").pvalue < 0.005
    assert list(results.rglob("*.mp4"))
