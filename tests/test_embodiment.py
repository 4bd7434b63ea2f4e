import numpy as np
import pytest
from pydantic import ValidationError

from embodia.embodiment import Part, gripper_conversion
from tests.robots import DROID

JOINTS, GRIPPER = DROID.action
COMMANDED = (JOINTS, GRIPPER.model_copy(update={"open": 1, "closed": -1, "unit": "command"}))


def test_a_grippers_sense_is_converted_and_is_no_misfit():
    assert DROID.misfits(DROID.model_copy(update={"action": COMMANDED})) == []
    rows = np.array([[0.5] * 7 + [0], [0.5] * 7 + [0.25], [0.5] * 7 + [1]])
    expected = [[0.5] * 7 + [1], [0.5] * 7 + [0.5], [0.5] * 7 + [-1]]
    np.testing.assert_allclose(gripper_conversion(DROID.action, COMMANDED)(rows), expected)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"robot": "ur5"}, "panda against ur5"),
        ({"fps": 20}, "15 Hz against 20 Hz"),
        ({"cameras": DROID.cameras[:2]}, "cameras"),
        ({"action": (JOINTS.model_copy(update={"unit": "deg"}), GRIPPER)}, "deg"),
        ({"action": (JOINTS.model_copy(update={"meaning": "joint_delta"}), GRIPPER)}, "joint_delta"),
        ({"state": (JOINTS, GRIPPER.model_copy(update={"open": None, "closed": None}))}, "state"),
    ],
)
def test_any_other_difference_is_one(change, named):
    (misfit,) = DROID.misfits(DROID.model_copy(update=change))
    assert named in misfit


def test_a_robot_may_have_more_cameras_than_the_policy_uses():
    assert DROID.model_copy(update={"cameras": DROID.cameras[:1]}).misfits(DROID) == []


@pytest.mark.parametrize(
    "part",
    [
        {"meaning": "rotation"},
        {"meaning": "rotation", "rotation": "quat_xyzw"},
        {"meaning": "gripper", "open": 1},
    ],
)
def test_a_half_described_part_is_refused(part):
    with pytest.raises(ValidationError):
        Part(name="x", size=3, **part)
