"""The requests of openpi's examples and of RoboLab, built here with openpi's own padding and encoder."""

import numpy as np
import pytest
from openpi_client.image_tools import resize_with_pad

from embodia.embodiment import Camera, Part
from embodia.policies.profile import CameraProfile, Profile
from embodia.serving.settings import ClientSettings
from tests.serving.served import ALOHA, DROID, DROID_VELOCITIES, LIBERO, changed, serving

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # openpi's use of websockets

SCENE = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)


def padded(level, size):
    return resize_with_pad(np.full((*size, 3), level, np.uint8), 224, 224)


PANDA_STATE = {"observation/joint_position": np.arange(7.0), "observation/gripper_position": np.array([0.25])}
DROID_REQUEST = {
    "observation/exterior_image_1_left": padded(50, (720, 1280)),
    "observation/wrist_image_left": padded(100, (720, 1280)),
    "prompt": "wave",
    **PANDA_STATE,
}
ROBOLAB_REQUEST = {"observation/image": np.full((540, 640, 3), 90, np.uint8), "prompt": "wave", **PANDA_STATE}
_ALOHA_LEVELS = {"cam_high": 50, "cam_low": 60, "cam_left_wrist": 70, "cam_right_wrist": 80}
ALOHA_REQUEST = {
    "state": np.zeros(14),
    "images": {name: padded(level, (480, 640)).transpose(2, 0, 1) for name, level in _ALOHA_LEVELS.items()},
}
LIBERO_REQUEST = {
    "observation/image": SCENE,
    "observation/wrist_image": SCENE // 2,
    "observation/state": np.arange(8.0),
    "prompt": "wave",
}
TWO_CAMERAS = {"cameras": DROID.cameras[:2]}


def levels(policy):
    return {camera: np.unique(picture).tolist() for camera, picture in policy.seen.pictures.items()}


@pytest.mark.parametrize("robot", [DROID, DROID.model_copy(update=TWO_CAMERAS)], ids=["three", "two"])
def test_the_droid_example_never_gets_positions(robot):
    with serving(robot, executed=10) as policy:
        with pytest.raises(RuntimeError, match=r"joint velocities.*--client droid-positions"):
            policy.infer(DROID_REQUEST)
        with pytest.raises(RuntimeError, match="joint velocities"):
            policy.infer(DROID_REQUEST | {"observation/exterior_image_2_left": padded(9, (720, 1280))})
    assert policy.told == []


def test_the_droid_example_gets_ten_velocities_and_the_policy_gets_pictures_without_bars(capsys):
    with serving(DROID_VELOCITIES, executed=16) as policy:
        assert policy.infer(DROID_REQUEST)["actions"].tolist() == policy.chunk[:10].tolist()
    assert levels(policy) == {
        "wrist_image_left": [100],
        "exterior_image_1_left": [50],
        "exterior_image_2_left": [50],
    }
    assert policy.seen.pictures["wrist_image_left"].shape == (126, 224, 3)
    assert policy.seen.state.tolist() == [0, 1, 2, 3, 4, 5, 6, 0.25]
    assert "warning: The client lacks a camera" in capsys.readouterr().err


def test_a_short_chunk_ends_by_holding_still(capsys):
    with serving(DROID_VELOCITIES, length=8) as policy:
        actions = policy.infer(DROID_REQUEST)["actions"]
    assert actions[8:] == pytest.approx(np.array([[0] * 7 + [0.07]] * 2))
    assert "needs 10 actions and the policy predicts 8" in capsys.readouterr().err


def test_a_client_that_is_said_to_take_positions_never_gets_the_ten_that_the_example_asserts():
    with serving(DROID, length=10, executed=10, client="droid-positions") as policy:
        assert policy.infer(DROID_REQUEST)["actions"][:, 0] * 100 == pytest.approx([*range(10), *[9] * 5])


def test_a_gripper_is_converted_both_ways():
    inverted = changed(changed(DROID, "action", 1, open=1, closed=0), "state", 1, open=100, closed=0)
    # RoboLab's keys are also the policy's own, so the server cannot know whether to convert.
    with serving(inverted) as policy, pytest.raises(RuntimeError, match="serve with --client robolab"):
        policy.infer(ROBOLAB_REQUEST)
    with serving(inverted, executed=32, client="robolab") as policy:
        actions = policy.infer(ROBOLAB_REQUEST | {"previous_actions": np.ones((1, 8))})["action"]
    assert actions[:, -1] == pytest.approx(1 - np.arange(32) / 100)
    assert policy.seen.state[-1] == 75
    assert policy.told[0].previous_actions.tolist() == [[1] * 7 + [0]]


@pytest.mark.parametrize(("client", "steps"), [(None, 4), ("robolab", 32)])
def test_robolabs_keys_get_the_usual_reply_unless_that_client_is_named(client, steps):
    with serving(DROID, client=client) as policy:
        assert policy.infer(ROBOLAB_REQUEST)["action"].tolist() == policy.chunk[:steps].tolist()


@pytest.mark.parametrize(
    ("robot", "sent", "difference"),
    [
        (DROID_VELOCITIES, ROBOLAB_REQUEST, "policy's is 7 joint_velocity"),
        (changed(ALOHA, "action", 0, meaning="joint_delta"), ALOHA_REQUEST, "6 joint_delta"),
        (changed(ALOHA, "action", 2, unit="deg"), ALOHA_REQUEST, r"\(deg\)"),
        (changed(LIBERO, "action", 0, meaning="position"), LIBERO_REQUEST, "policy's is 3 position "),
        (changed(LIBERO, "action", 0, unit="m"), LIBERO_REQUEST, r"position_delta \(m\)"),
        (changed(LIBERO, "state", 1, rotation="euler_xyz"), LIBERO_REQUEST, "state.*euler_xyz"),
        (DROID, LIBERO_REQUEST, "7 joint_position"),
        (changed(ALOHA, "action", 0, meaning="other", unit="deg"), ALOHA_REQUEST, r"6 other \(deg\)"),
        (changed(LIBERO, "state", 2, unit="mm"), LIBERO_REQUEST, r"2 other \(mm\)"),
        (changed(DROID_VELOCITIES, "action", 0, unit="deg/s"), DROID_REQUEST, r"\(deg/s\)"),
    ],
)
def test_numbers_of_another_kind_are_refused(robot, sent, difference):
    with (
        serving(robot, task="wave") as policy,
        pytest.raises(RuntimeError, match=f"cannot drive.*{difference}"),
    ):
        policy.infer(sent)


@pytest.mark.parametrize("values", [{"fps": 30}, {"action": (Part(name="all", size=14, meaning="other"),)}])
def test_a_policy_that_may_not_fit_needs_the_users_word(values):
    robot = ALOHA.model_copy(update=values)
    with serving(robot, task="wave") as policy, pytest.raises(RuntimeError, match="--client aloha"):
        policy.infer(ALOHA_REQUEST)
    with serving(robot, task="wave", client="aloha") as policy:
        assert policy.infer(ALOHA_REQUEST)["actions"].shape == (25, 14)


def test_another_spelling_of_a_unit_fits():
    with serving(changed(ALOHA, "action", 0, unit="radians"), task="wave") as policy:
        assert policy.infer(ALOHA_REQUEST)["actions"].tolist() == policy.chunk[:25].tolist()


NVIDIAS_REQUEST = DROID_REQUEST | {"observation/exterior_image_2_left": SCENE}


@pytest.mark.parametrize(
    ("robot", "sent", "difference"),
    [
        (changed(DROID, "action", 0, unit="deg"), NVIDIAS_REQUEST, "policy's is 7 joint_position (deg)"),
        (changed(DROID, "action", 1, open=1, closed=0), NVIDIAS_REQUEST, "an open and a closed gripper"),
        (DROID.model_copy(update={"fps": 30}), ROBOLAB_REQUEST, "runs at 30 Hz"),
    ],
)
def test_a_request_that_is_answered_as_it_is_gets_one_warning_if_its_client_may_differ(
    robot, sent, difference
):
    with serving(robot) as policy:
        client = policy.connect()
        first, second = client.infer(sent), client.infer(sent)
    assert first["actions"].tolist() == policy.chunk[:4].tolist()
    [warning] = first["warnings"]
    assert difference in warning and "warnings" not in second
    with serving(robot, client="embodia") as policy:
        assert "warnings" not in policy.infer(sent)
    with serving(DROID) as policy:
        assert "warnings" not in policy.infer(sent)


def test_the_aloha_example_gets_a_prompt_and_its_cameras_are_matched():
    with serving(ALOHA) as policy, pytest.raises(RuntimeError, match="--task"):
        policy.infer(ALOHA_REQUEST)
    with serving(ALOHA, profile=Profile.unknown(ALOHA).model_copy(update={"task": "fold"})) as policy:
        assert policy.infer(ALOHA_REQUEST)["actions"].tolist() == policy.chunk[:25].tolist()
    assert policy.told[0].task == "fold"
    assert levels(policy) == {"top": [50], "left_wrist": [70], "right_wrist": [80]}
    with serving(ALOHA, task="wave", pictures=ClientSettings(cameras={"top": "cam_low"})) as policy:
        policy.infer(
            ALOHA_REQUEST | {"images": {key: ALOHA_REQUEST["images"][key] for key in list(_ALOHA_LEVELS)[:3]}}
        )
    assert levels(policy) == {"top": [60], "left_wrist": [70], "right_wrist": [0]}


def test_a_dark_edge_of_the_scene_is_not_taken_for_a_bar():
    scene = np.zeros((480, 640, 3), np.uint8)
    scene[200:280] = 200
    picture = resize_with_pad(scene, 224, 224).transpose(2, 0, 1)
    with serving(ALOHA, task="wave") as policy:
        policy.infer({"state": np.zeros(14), "images": {"cam_high": picture}})
    assert policy.seen.pictures["top"].shape == (168, 224, 3)


@pytest.mark.parametrize(
    ("format", "flip", "expected"),
    [
        ("robomimic", "vertical", SCENE[:, ::-1]),
        ("robomimic", "both", SCENE),
        ("robomimic", "none", SCENE[::-1, ::-1]),
        ("lerobot", "none", SCENE),
        (None, "none", SCENE[:, ::-1]),
    ],
)
def test_liberos_pictures_are_turned_as_in_the_training_data(format, flip, expected):
    cameras = {camera.name: CameraProfile(size=(128, 128), flip=flip) for camera in LIBERO.cameras}
    profile = Profile.unknown(LIBERO).model_copy(update={"cameras": cameras, "format": format})
    with serving(LIBERO.unoriented, profile=profile) as policy:
        assert policy.infer(LIBERO_REQUEST)["actions"].shape == (5, 7)
    assert np.array_equal(policy.seen.pictures["agentview"], expected)
    assert np.array_equal(policy.seen.pictures["eye_in_hand"], expected // 2)


@pytest.mark.parametrize(("orientation", "expected"), [("upright", SCENE[:, ::-1]), ("mirrored", SCENE)])
def test_liberos_pictures_lie_as_the_policy_states(orientation, expected):
    with serving(LIBERO.unoriented.with_orientations({"agentview": orientation})) as policy:
        policy.infer(LIBERO_REQUEST)
    assert np.array_equal(policy.seen.pictures["agentview"], expected)


def test_a_program_that_only_shares_an_examples_keys_is_answered_as_any_other():
    cameras = {"cameras": (Camera(name="image"), Camera(name="wrist_image", view="wrist"))}
    with serving(DROID.model_copy(update=cameras)) as policy:
        assert policy.infer(LIBERO_REQUEST)["actions"].shape == (4, 8)
    assert np.array_equal(policy.seen.pictures["image"], SCENE)
    with serving(DROID.model_copy(update=TWO_CAMERAS), client="embodia") as policy:
        assert policy.infer(DROID_REQUEST)["actions"].shape == (4, 8)
