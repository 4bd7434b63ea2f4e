"""What Embodia makes of a task's terms, and of its name. None of this needs Isaac Lab."""

import sys

import pytest

from embodia import simulators
from embodia.datasets.card import load_card
from embodia.errors import Absent, InputError
from embodia.simulators.isaaclab import cards, installation
from embodia.simulators.isaaclab.__main__ import card_text

ARM = [False] * 7
GRIPPER = {"name": "gripper", "size": 1, "kind": "BinaryJointPositionAction", "asset": "robot"}


def inverse_kinematics(size, scale=1.0, relative=True, command="pose"):
    controller = {"use_relative_mode": relative, "command_type": command}
    settings = {"scale": scale, "offset": 0.0, "controller": controller}
    kind = "DifferentialInverseKinematicsAction"
    return {"name": "arm", "size": size, "kind": kind, "asset": "robot", "settings": settings}


def joints(kind, **settings):
    settings = {"scale": 1.0, "offset": 0.0} | settings
    return {"name": "arm", "size": 7, "kind": kind, "asset": "robot", "slides": ARM, "settings": settings}


def observed(name, size, kind, **keys):
    return {"name": name, "size": size, "kind": kind, "asset": "robot"} | keys


def stacking(**changes):
    """Like Isaac Lab's Franka that stacks cubes."""
    task = {
        "robot": "panda",
        "step_seconds": 0.01 * 5,
        "scenes": 1,
        "backend": "cpu",
        "actions": [inverse_kinematics(6, scale=0.5), GRIPPER],
        "observations": [
            observed("joint_pos", 9, "joint_pos_rel", slides=[*ARM, True, True]),
            observed("object", 39, "object_obs"),
            observed("drawer", 1, "joint_pos", asset="cabinet", slides=[True]),
            observed("eef_quat", 4, "ee_frame_quat"),
        ],
        "is_concatenated": False,
        "cameras": ["obs/table_cam", "cameras/wrist_cam"],
        "terminations": ["success"],
    }
    return cards.Description.model_validate(task | changes)


def test_a_task_with_cameras_tells_its_policy_only_of_the_robot():
    embodiment = cards.derive(stacking()).embodiment
    assert embodiment.fps == 20
    assert [(one.name, one.view) for one in embodiment.cameras] == [
        ("table_cam", "exterior"),
        ("wrist_cam", "wrist"),
    ]
    assert list(map(str, embodiment.state)) == [
        "9 joint_position (rad and m from the default)",
        "4 rotation (quat_xyzw, 1)",
    ]
    assert str(embodiment.action[-1]) == "1 gripper (1 open, -1 closed)"


def test_a_task_without_a_camera_gives_every_term_from_its_place():
    state = cards.derive(stacking(cameras=["viewer"], is_concatenated=True)).state
    assert [(part.source, part.start) for part in state] == [("obs", 0), ("obs", 9), ("obs", 48), ("obs", 49)]


def test_a_scaled_observation_loses_its_meaning():
    [part] = cards.derive(stacking(observations=[observed("q", 7, "joint_pos", is_altered=True)])).state
    assert (part.meaning, part.unit) == ("other", "unknown")


@pytest.mark.parametrize(
    ("term", "parts"),
    [
        (inverse_kinematics(6, 0.5), ["3 position_delta (0.5 m)", "3 rotation_delta (axis_angle, 0.5 rad)"]),
        (
            inverse_kinematics(6, [0.1, 0.1, 0.2, 1, 1, 1]),
            ["3 position_delta ([0.1, 0.1, 0.2] m)", "3 rotation_delta (axis_angle, rad)"],
        ),
        (inverse_kinematics(7, relative=False), ["3 position (m)", "4 rotation (quat_xyzw, 1)"]),
        (inverse_kinematics(3, command="position"), ["3 position_delta (m)"]),
        (joints("JointPositionAction"), ["7 joint_position (rad)"]),
        (
            joints("JointPositionAction", scale=0.5, use_default_offset=True),
            ["7 joint_position (0.5 rad from the default)"],
        ),
        (joints("RelativeJointPositionAction", offset=1, use_zero_offset=True), ["7 joint_delta (rad)"]),
        (joints("JointVelocityAction"), ["7 joint_velocity (rad/s)"]),
        (joints("MyOwnAction"), ["7 other (unknown)"]),
    ],
)
def test_an_action_term_gives_its_meaning_and_unit(term, parts):
    assert list(map(str, cards.derive(stacking(actions=[term])).embodiment.action)) == parts


def test_the_printed_card_loads_and_names_only_recorded_cameras(tmp_path):
    file = tmp_path / "card.yaml"
    file.write_text(card_text(stacking()))
    card = cards.fit(load_card(str(file)), stacking(), "card.yaml")
    assert [camera.source for camera in card.cameras] == ["obs/table_cam"]
    assert not card.embodiment.misfits(cards.derive(stacking()).embodiment)
    assert "# - {name: object, size: 39" in file.read_text()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"fps": 30}, "runs at 20 Hz"),
        ({"cameras.table_cam.source": "obs/tabel_cam"}, "Did you mean 'obs/table_cam'"),
        ({"pictures.flip": "vertical"}, "upright"),
        ({"state.eef_quat.source": "obs/eef_qaut"}, "Did you mean 'obs/eef_quat'"),
        ({"state.eef_quat.start": 1}, "has 4 values a row"),
        ({"state.eef_quat.source": "actions"}, "yet to be chosen"),
        ({"state.eef_quat.rotation": "quat_wxyz"}, "is quat_xyzw"),
        ({"cameras.table_cam.orientation": "mirrored"}, "upright"),
        ({"action.gripper.start": 0}, "in their order"),
        ({"action.gripper.shift": 1}, "shift"),
    ],
)
def test_a_card_that_the_simulator_cannot_follow_is_refused(overrides, cause):
    card = cards.derive(stacking()).overridden(overrides)
    with pytest.raises(InputError, match=f"mine.yaml.*{cause}"):
        cards.fit(card, stacking(), "mine.yaml")


@pytest.mark.parametrize(
    ("task", "python", "cause"),
    [
        ("missing.py:Task", sys.executable, "There is no file .*missing.py"),
        ("task.py", sys.executable, "Add the id"),
        ("Task", "/no/python", "cannot be run"),
        ("Task", sys.executable, "No module named.*make isaaclab"),
    ],
)
def test_a_wrong_name_or_python_is_explained(monkeypatch, task, python, cause):
    monkeypatch.setenv(installation.PYTHON, python)
    with pytest.raises(InputError, match=cause):
        simulators.create(f"isaaclab:{task}").check_expert()


def test_without_an_installation_isaac_lab_is_absent(monkeypatch, tmp_path):
    monkeypatch.delenv(installation.PYTHON, raising=False)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(Absent, match="make isaaclab"):
        installation.find()
