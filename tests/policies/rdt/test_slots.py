"""A robot's parts and cameras reach the places that RDT's authors gave their meanings."""

import numpy as np
import pytest

from embodia.datasets.card import load_card
from embodia.embodiment import Camera, Embodiment, Part
from embodia.errors import InputError
from embodia.policies import Robot
from embodia.policies.rdt import RdtSettings, robots
from embodia.policies.toolkit import Columns
from tests.policies.rdt.published import EXPECTED, aloha

SLOT = EXPECTED["slots"]
ROT6D = EXPECTED["rot6d_of_euler_0.3_-0.5_2"]
JOINTS = {"name": "joints", "size": 2, "meaning": "joint_position", "unit": "rad"}


def robot(*action, state=(), cameras=None):
    cameras = [Camera(name=name, view=view) for name, view in (cameras or {}).items()]
    state, action = ([Part(**part) for part in parts] for parts in (state, action))
    return Embodiment(robot="arm", fps=20, cameras=cameras, state=state, action=action)


def adapter(embodiment, usual=None, **keys):
    convention = robots.convention_of(RdtSettings(**keys), embodiment, "mine")
    stored = convention.model_copy(update={"action_range": usual}).model_dump()
    return robots.Adapter(Robot(name="mine", embodiment=embodiment, convention=stored))


def part(meaning, size, unit, **keys):
    return {"name": meaning, "meaning": meaning, "size": size, "unit": unit} | keys


@pytest.mark.parametrize("side", ["", "left_"])
@pytest.mark.parametrize(
    ("described", "values", "slot", "expected"),
    [
        (part("joint_position", 2, "deg"), [180, -90], "arm_joint_0_pos", [np.pi, -np.pi / 2]),
        (part("joint_velocity", 1, "deg/s"), [90], "arm_joint_0_vel", [np.pi / 2]),
        (part("joint_delta", 1, "0.1 rad"), [0.5], "arm_joint_0_vel", [1]),
        (part("gripper", 1, "command", open=-1, closed=1), [-0.5], "gripper_open", [0.75]),
        (part("gripper", 2, "m", open=0.04, closed=0), [0.04, 0.01], "gripper_open", [1, 0.25]),
        (part("position", 3, "mm"), [100, -20, 3], "eef_pos_x", [0.1, -0.02, 0.003]),
        (part("position_delta", 3, "0.05 m"), [1, 0, -0.5], "eef_vel_x", [1, 0, -0.5]),
        (part("rotation", 3, "rad", rotation="euler_xyz"), [0.3, -0.5, 2], "eef_angle_0", ROT6D),
        (part("rotation", 3, "deg", rotation="euler_xyz"), np.degrees([0.3, -0.5, 2]), "eef_angle_0", ROT6D),
        (
            part("rotation", 4, "1", rotation="quat_wxyz"),
            [0.5**0.5, 0, 0, 0.5**0.5],
            "eef_angle_0",
            [0, 1, 0, -1, 0, 0],
        ),
        (
            part("rotation_delta", 3, "-0.1 rad", rotation="euler_xyz"),
            [0, 1, 0],
            "eef_angular_vel_roll",
            [0, -2, 0],
        ),
        (
            part("rotation_delta", 4, "1", rotation="quat_xyzw"),
            [np.sin(0.05), 0, 0, np.cos(0.05)],
            "eef_angular_vel_roll",
            [2, 0, 0],
        ),
    ],
)
def test_a_part_reaches_its_slots_in_si_units_and_comes_back(described, values, slot, expected, side):
    embodiment = robot(described | {"name": f"{side}part"}, state=[JOINTS])
    packing = adapter(embodiment).action
    vector = np.zeros(128)
    where = slice(SLOT[side + slot], SLOT[side + slot] + len(expected))
    vector[where] = expected
    np.testing.assert_allclose(packing.pack(np.array([values], np.float32)), [vector], atol=1e-5)
    np.testing.assert_allclose(packing.unpack(vector[None]), [values], atol=1e-4)
    assert np.flatnonzero(packing.mask).tolist() == list(range(128))[where]


def test_a_single_left_arm_takes_the_right_arms_slots():
    assert np.flatnonzero(adapter(robot(JOINTS | {"name": "LeftArm"})).mask).tolist() == [0, 1]


def test_a_rotation_comes_back_as_the_data_spells_it():
    embodiment = robot(part("rotation", 3, "deg", rotation="euler_xyz"))
    packing = adapter(embodiment, Columns(names=(), low=(170, -10, -10), high=(200, 10, 10))).action
    np.testing.assert_allclose(
        packing.unpack(packing.pack(np.array([[190.0, 5, 0]]))), [[190, 5, 0]], atol=1e-3
    )


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ([part("other", 2, "m", name="base")], "part base of mine, which has the meaning other"),
        ([JOINTS | {"unit": "unknown"}], "part joints of mine, which has the unit unknown"),
        ([JOINTS | {"unit": "0 rad"}], "which has the unit 0 rad"),
        ([part("position", 2, "px")], "part position of mine, which has the unit px"),
        ([JOINTS | {"size": 14}], "has 14 values, and an arm's joint_position has 10 slots"),
        ([part("gripper", 1, "m")], "part gripper of mine, which does not say when it is open"),
        ([JOINTS, JOINTS | {"name": "second"}], "part second of mine, which needs slot 0, which joints has"),
    ],
)
def test_a_part_without_slots_is_refused_by_name(parts, said):
    with pytest.raises(InputError, match=f"{said}.*policy.action_slots"):
        adapter(robot(*parts))


def test_chosen_slots_pass_values_as_they_are_or_leave_them_out():
    embodiment = robot(JOINTS, part("other", 2, "m/s", name="base"), state=[part("other", 1, "N"), JOINTS])
    chosen = adapter(embodiment, state_slots={"other": None}, action_slots={"base": 100})
    assert np.flatnonzero(chosen.mask).tolist() == [0, 1, 100, 101]
    assert chosen.action.pack(np.array([1.0, 2, 3, 4]))[[0, 1, 100, 101]].tolist() == [1, 2, 3, 4]
    assert chosen.state.pack(np.array([9.0, 1, 2])).tolist() == [1, 2] + [0] * 126
    with pytest.raises(InputError, match="would end beyond slot 127"):
        adapter(embodiment, state_slots={"other": None}, action_slots={"base": 127})
    with pytest.raises(InputError, match="names the part bass, which no robot's action has"):
        robots.refuse_unknown_parts(RdtSettings(action_slots={"bass": 100}), [embodiment])


def test_cameras_take_their_places_by_view():
    def places(embodiment, **keys):
        return adapter(embodiment, **keys).convention.cameras

    # DROID's "left" is a lens of its only wrist camera.
    assert places(load_card("droid").embodiment) == ("exterior_image_1_left", "wrist_image_left")
    assert places(load_card("realomni").embodiment) == (None, "right_wrist", "left_wrist")
    assert places(robot(JOINTS, cameras={"front": "exterior", "eyes": "head"})) == ("eyes",)
    assert places(aloha(["cam_high", "cam_left_wrist"])) == ("cam_high", None, "cam_left_wrist")
    assert places(aloha(["cam_high", "cam_right_wrist"])) == ("cam_high", "cam_right_wrist")
    unclear = robot(JOINTS, cameras={"a": "wrist", "b": "wrist"})
    with pytest.raises(InputError, match=r"a and b, do not tell the right from the left.*policy\.cameras"):
        places(unclear)
    assert places(unclear, cameras=[None, "b", "a"]) == (None, "b", "a")
    with pytest.raises(InputError, match="names c, which mine lacks"):
        places(unclear, cameras=["c"])
