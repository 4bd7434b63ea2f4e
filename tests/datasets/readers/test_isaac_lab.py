"""These tests cover how Isaac Lab's files come to fit their simulator."""

import json

import pytest

from embodia.datasets.dataset import Dataset
from tests.datasets.helpers import episodes, reasons
from tests.datasets.readers.test_simulator_files import rows, write_demo

CARD = {
    "format": "robomimic",
    "robot": "gantry",
    "fps": 10,
    "state": [
        {"name": "q", "size": 4, "meaning": "rotation", "rotation": "quat_xyzw", "source": "obs/eef_quat"}
    ],
    "action": [{"name": "move", "size": 7, "meaning": "joint_delta", "unit": "rad", "source": "actions"}],
}
ISAAC_LAB = {"data/env_args": {"type": 2}}
POSE = {"obs/eef_quat": rows(4)}


def recorded(card):
    origin = "isaaclab:tasks/lift.py:Lift/nominal/4"
    return {"data/embodia_card": card, "data/demo_0/embodia_origin": origin, "format_version": 1} | ISAAC_LAB


def test_what_record_stored_gives_the_embodiment_and_the_origin(tmp_path, convert):
    out = convert(write_demo(tmp_path / "demo.hdf5", POSE, recorded(CARD))).out
    embodiment = Dataset(out).embodiment
    assert (embodiment.robot, embodiment.fps, embodiment.action[0].meaning) == ("gantry", 10, "joint_delta")
    assert episodes(out)[0]["episode_id"] == "isaaclab:tasks/lift.py:Lift/nominal/4"


def test_a_file_recorded_with_another_card_is_set_aside(tmp_path, convert):
    other = CARD | {"action": [CARD["action"][0] | {"unit": "0.5 rad"}]}
    write_demo(tmp_path / "demos/a.hdf5", POSE, recorded(CARD))
    write_demo(tmp_path / "demos/b.hdf5", POSE, recorded(other))
    [reason] = reasons(convert(tmp_path / "demos"))
    assert "Ingest it by itself" in reason


@pytest.mark.parametrize(("version", "form"), [({}, "quat_wxyz"), ({"format_version": 1}, "quat_xyzw")])
def test_a_tasks_card_follows_the_files_order_of_quaternions(tmp_path, convert, version, form):
    card = tmp_path / "card.yaml"
    card.write_text(json.dumps(CARD))
    out = convert(write_demo(tmp_path / "demos/demo.hdf5", POSE, ISAAC_LAB | version), card=str(card)).out
    assert Dataset(out).embodiment.state[0].rotation == form


def test_without_a_card_the_user_learns_how_to_get_one(tmp_path, convert):
    notes = convert(write_demo(tmp_path / "demo.hdf5", POSE, ISAAC_LAB)).summary["notes"]
    assert any("python -m embodia.simulators.isaaclab" in note for note in notes)
