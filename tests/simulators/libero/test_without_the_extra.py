"""What needs no LIBERO: its demonstrations' scenes, its ports' cards, its tasks and its assets."""

import json
import sys

import numpy as np
import pytest

from embodia import api, simulators
from embodia.datasets.card import load_card
from embodia.datasets.dataset import Dataset
from embodia.embodiment import Observation, Situation
from embodia.errors import Absent, InputError
from embodia.eval.recorded_scenes import with_recorded_scenes
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.suite import Suite
from embodia.platform.config import settings
from embodia.rollout.loop import converting
from embodia.simulators.libero import installation, tasks
from tests.datasets import helpers

STOVE = "KITCHEN_SCENE3_turn_on_the_stove"
TASK = f"libero:libero_10/{STOVE}"
ASSET_FOLDERS = (
    "articulated_objects scenes stable_hope_objects stable_scanned_objects textures turbosquid_objects"
)
MODEL = """<mujoco><worldbody>
  <body name="stove" pos="0.1 -0.2 0.9" quat="0 0 0 1"><body name="knob"><joint/></body></body>
  <body name="pot" pos="1 1 1"><joint type="free"/></body>
</worldbody></mujoco>"""


def make_assets(folder):
    for name in ASSET_FOLDERS.split():
        (folder / name).mkdir(parents=True)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A package with LIBERO's layout and two tasks, which fails if it is imported."""
    folder = tmp_path / "site/libero/libero"
    (folder / "benchmark").mkdir(parents=True)
    (folder.parent / "__init__.py").write_text("raise AssertionError")
    names = {"libero_10": ["LIVING_ROOM_SCENE10_lift_the_mug", STOVE]}
    (folder / "benchmark/libero_suite_task_map.py").write_text(f"libero_task_map = {names}")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "libero", raising=False)
    monkeypatch.delenv(installation.ASSETS_VARIABLE, raising=False)
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "home"))
    tasks.task_names.cache_clear()
    yield folder
    tasks.task_names.cache_clear()


@pytest.fixture
def installed(package):
    make_assets(package / "assets")


def write_demonstrations(path, models):
    """One demonstration for each number in `models`, whose states all hold that number."""
    widths = {"actions": 7, "states": 3, "obs/ee_pos": 3, "obs/ee_ori": 3, "obs/gripper_states": 2}
    arrays = {}
    about = {"data/bddl_file_name": f"libero/libero/bddl_files/libero_10/{STOVE}.bddl"}
    for number, model in models.items():
        demo = f"data/demo_{number}"
        arrays |= {f"{demo}/{key}": np.full((3, width), number + 0.1) for key, width in widths.items()}
        arrays[f"{demo}/states"][1:] = -1
        for camera in ("agentview", "eye_in_hand"):
            arrays[f"{demo}/obs/{camera}_rgb"] = np.zeros((3, 32, 32, 3), np.uint8)
        about[f"{demo}/model_file"] = model
    helpers.write_hdf5(path, arrays, about)


def test_a_replay_gets_each_demonstrations_first_state_and_fixtures_also_from_a_copy(installed, tmp_path):
    write_demonstrations(tmp_path / "raw/stove_demo.hdf5", {2: MODEL, 5: "<mujoco", 7: MODEL, 10: MODEL})
    data = helpers.convert(tmp_path / "raw", tmp_path / "data").out
    api.edit(data, episodes=[2], drop=True)
    copy = helpers.convert(data, tmp_path / "copy").out
    stove = {"stove": {"pos": [0.1, -0.2, 0.9], "quat": [0, 0, 0, 1]}}
    for root, task in ((data, TASK), (copy, "libero:libero_10/1")):
        resolved = ResolvedSuite.open(Suite(tasks=(task,)), as_recorded=True)
        resolved = with_recorded_scenes(resolved, Dataset(root))
        assert {origin: json.loads(text) for origin, text in resolved.options["recorded_scenes"].items()} == {
            f"{TASK}/nominal/2": {"state": [2.1] * 3, "fixed_bodies": stove},
            f"{TASK}/nominal/10": {"state": [10.1] * 3, "fixed_bodies": stove},
        }
    assert len(Dataset(data).episodes) == 4  # the one with a damaged model can still be trained on


@pytest.mark.parametrize(
    ("card", "closing_action"),
    [
        ("libero-lerobot", [0.1, 0.2, 0.3, 0, 0, 0.5, 1]),
        ("libero-nvidia", [0.1, 0.2, 0.3, 0, 0, 0.5, 0]),
        ("libero-cosmos3", [0.1, 0.2, 0.3, np.cos(0.5), np.sin(0.5), 0, -np.sin(0.5), np.cos(0.5), 0, 0]),
    ],
)
def test_a_policy_of_a_port_sees_pictures_turned_as_there_and_drives_the_simulator(
    installed, card, closing_action
):
    rendered = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    seen = []

    def act(situations):
        seen.extend(situations[0].history[0].pictures.values())
        return [np.array([closing_action], np.float32)]

    trained = load_card(card).embodiment
    simulated = simulators.create(TASK).embodiment
    assert trained.misfits(simulated, converted=True) == []
    upright = Observation(
        dict.fromkeys(["agentview", "eye_in_hand"], rendered[::-1]), np.zeros(8, np.float32)
    )
    [actions] = converting(act, trained, simulated)([Situation("Turn", [upright], seed=0, step=0)])
    assert np.array_equal(seen, [rendered[::-1, ::-1]] * 2)
    assert actions[0] == pytest.approx([0.1, 0.2, 0.3, 0, 0, 0.5, 1], abs=1e-6)


@pytest.mark.parametrize("name", ["spatial", "object", "goal", "10"])
def test_a_suite_has_ten_tasks_and_the_benchmarks_fifty_start_states(name):
    suite = settings.load("suite", f"libero-{name}", Suite)
    assert [task.partition("/")[0] for task in suite.tasks] == [f"libero:libero_{name}"] * 10
    assert suite.seeds == range(50)


def test_a_task_goes_by_its_name_or_its_number(installed):
    assert simulators.create(TASK).instructions == ["turn on the stove"]
    assert simulators.create("libero:libero_10/1").instructions == ["turn on the stove"]
    assert simulators.create("libero:libero_10/0").instructions == ["lift the mug"]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("libero-10/0", "libero_10"),
        ("libero_10", "libero:libero_10/0 to libero:libero_10/1"),
        ("libero_10/2", "libero:libero_10/0 to libero:libero_10/1"),
        ("libero_10/turn_on_the_stove", STOVE),
    ],
)
def test_an_unknown_task_is_refused_with_the_known_ones(installed, task, message):
    with pytest.raises(InputError, match=message):
        simulators.create(f"libero:{task}")


def test_a_folder_called_libero_is_not_taken_for_the_package(tmp_path, monkeypatch):
    (tmp_path / "libero").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "libero", raising=False)
    with pytest.raises(Absent, match="make libero"):
        installation.package_folder()


def test_assets_count_only_once_their_download_has_ended(package, tmp_path, monkeypatch):
    def interrupted(name, repo_type, local_dir):
        make_assets(local_dir)
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", interrupted)
    with pytest.raises(InputError, match=r"libero-assets could not be fetched.*EMBODIA_LIBERO_ASSETS"):
        installation.fetch_assets()
    with pytest.raises(Absent, match=r"-m embodia\.simulators\.libero"):
        simulators.create(TASK)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: None)
    assert installation.fetch_assets() == tmp_path / "home/cache/libero/assets"


def test_a_wrong_folder_of_assets_is_a_failure(package, tmp_path, monkeypatch):
    monkeypatch.setenv(installation.ASSETS_VARIABLE, str(tmp_path))
    with pytest.raises(InputError, match="libero/libero/assets in a checkout") as refusal:
        installation.fetch_assets()
    assert not isinstance(refusal.value, Absent)
