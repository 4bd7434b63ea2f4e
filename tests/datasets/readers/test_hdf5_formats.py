import json

import cv2
import h5py
import numpy as np
import pytest
from pytest import approx

from embodia.errors import InputError
from tests.datasets import helpers
from tests.datasets.helpers import (
    RED,
    column,
    episodes,
    numbered,
    numbers_shown,
    open_in_lerobot,
    pixels,
    reasons,
    sample,
    write_aloha,
    write_hdf5,
)


def padded(files):
    return np.array([np.frombuffer(file.ljust(max(map(len, files)) + 50, b"\0"), np.uint8) for file in files])


def as_opencv_writes(picture):
    return cv2.imencode(".jpg", picture)[1].tobytes()


def first_picture(out, camera):
    return pixels(open_in_lerobot(out)[0][f"observation.images.{camera}"])


def side_file(out):
    return json.loads((out / "meta/embodia.json").read_text())


def test_aloha_needs_no_card_and_says_what_it_assumes(tmp_path, convert):
    arrays = [write_aloha(tmp_path / f"aloha/episode_{n}.hdf5", seed=n) for n in (2, 10)]
    result = convert(tmp_path / "aloha", task="Fold the towel")
    data = open_in_lerobot(result.out)
    assert (data.fps, data[0]["task"]) == (50, "Fold the towel")
    for key, name in {"action": "action", "extra.observations.qvel": "observations/qvel"}.items():
        assert np.array_equal(column(result.out, key), np.concatenate([episode[name] for episode in arrays]))
    assert numbers_shown(data, "cam_high") == [*range(6)] * 2
    assert side_file(result.out)["card"]["assumed"].keys() == {"fps", "action", "pictures.colour"}
    assert sum(note.startswith("Assumed") for note in result.summary["notes"]) == 3
    assert "fps" not in side_file(convert(tmp_path / "aloha", "slower", fps=30).out)["card"]["assumed"]


@pytest.mark.parametrize(
    ("encode", "overrides"), [(as_opencv_writes, {}), (helpers.jpeg, {"pictures.colour": "rgb"})]
)
def test_aloha_rows_of_padded_jpeg_come_out_red(tmp_path, convert, encode, overrides):
    write_aloha(tmp_path / "aloha/episode_0.hdf5", observations__images__cam_high=padded([encode(RED)] * 6))
    picture = first_picture(convert(tmp_path / "aloha", overrides=overrides).out, "cam_high")
    assert picture.shape == RED.shape and picture == approx(RED, abs=8)


def test_pictures_that_lag_are_shifted_and_the_shift_is_recorded(tmp_path, convert):
    lagging = np.array([numbered(step) for step in (99, 0, 1, 2, 3, 4)])
    action = np.arange(6)[:, None] + np.zeros(14)
    write_aloha(tmp_path / "aloha/episode_0.hdf5", observations__images__cam_high=lagging, action=action)
    out = convert(tmp_path / "aloha", overrides={"cameras.cam_high.shift": 1}).out
    assert (
        numbers_shown(open_in_lerobot(out), "cam_high") == column(out, "action")[:, 0].tolist() == [*range(5)]
    )
    assert side_file(out)["card"]["cameras"][0]["shift"] == 1


@pytest.mark.parametrize(("overrides", "corner"), [({}, (0, 0)), ({"pictures.flip": "both"}, (0, -1))])
def test_libero_is_set_upright_and_the_flip_is_recorded(tmp_path, convert, overrides, corner):
    upright = np.zeros((32, 32, 3), np.uint8)
    upright[:8, :8] = 255
    widths = {"actions": 7, "obs/ee_pos": 3, "obs/ee_ori": 3, "obs/gripper_states": 2}
    arrays = {f"data/demo_{n}/{key}": np.full((3, w), n) for n in (2, 10) for key, w in widths.items()}
    for n, camera in ((n, camera) for n in (2, 10) for camera in ("agentview", "eye_in_hand")):
        arrays[f"data/demo_{n}/obs/{camera}_rgb"] = np.array([upright[::-1]] * 3)
    about = {
        "data/problem_info": {"language_instruction": "open the drawer"},
        "data/macros_image_convention": "opengl",
    }
    write_hdf5(tmp_path / "libero/open_demo.hdf5", arrays, about)
    out = convert(tmp_path / "libero", overrides=overrides).out
    picture = first_picture(out, "agentview")
    assert [c for c in ((0, 0), (0, -1), (-1, 0), (-1, -1)) if picture[c].mean() > 128] == [corner]
    assert side_file(out)["card"]["pictures"]["flip"] == overrides.get("pictures.flip", "vertical")
    assert column(out, "action")[::3, 0].tolist() == [2, 10]
    assert episodes(out)[0]["tasks"] == ["open the drawer"]


def test_robosuite_sample(convert):
    out = convert(sample("robomimic-robosuite-lift"), task="Lift the cube").out
    data = open_in_lerobot(out)
    assert (data.fps, list(data.meta.episodes["length"])) == (20, [482, 510, 392])
    assert data[0]["action"].tolist() == [0, 0, 0, 0, 0, 0, -1]
    assert data[0]["extra.states"].shape == (32,)
    assert np.abs(column(out, "action")).max() == approx(3.75)


def test_robomimic_with_observations(tmp_path, convert):
    widths = {"actions": 7, "obs/robot0_eef_pos": 3, "obs/robot0_eef_quat": 4, "obs/robot0_gripper_qpos": 2}
    arrays = {f"data/demo_0/{key}": np.full((4, width), width) for key, width in widths.items()}
    arrays["data/demo_0/obs/robot0_eye_in_hand_image"] = np.array([numbered(step) for step in range(4)])
    options = {"control_freq": 10, "robots": ["Sawyer"], "controller_configs": {"type": "OSC_POSE"}}
    write_hdf5(
        tmp_path / "demo.hdf5",
        arrays,
        {"data/env_args": {"env_kwargs": options}, "data/demo_0/success": True},
    )
    out = convert(tmp_path / "demo.hdf5").out
    data, robot = open_in_lerobot(out), side_file(out)["embodiment"]
    assert data[0]["observation.state"].tolist() == [3] * 3 + [4] * 4 + [2] * 2
    assert numbers_shown(data, "robot0_eye_in_hand") == [0, 1, 2, 3]
    assert (robot["fps"], robot["robot"], robot["cameras"][0]["view"]) == (10, "sawyer", "wrist")
    assert (robot["action"][2]["open"], episodes(out)[0]["success"]) == (-1, True)


def test_robotwin_acts_towards_the_next_row_in_true_colours(tmp_path, convert):
    arrays = {"joint_action/vector": np.arange(200)[:, None] + np.zeros(14)}
    arrays["observation/head_camera/rgb"] = np.array([as_opencv_writes(RED)] * 200)
    arrays["observation/left_camera/rgb"] = np.array([as_opencv_writes(numbered(n)) for n in range(200)])
    write_hdf5(tmp_path / "twin/data/episode0.hdf5", arrays)
    (tmp_path / "twin/instructions").mkdir()
    (tmp_path / "twin/instructions/episode0.json").write_text(
        '{"seen": ["Hit it", "Tap it"], "unseen": ["No"]}'
    )
    out = convert(tmp_path / "twin").out
    data = open_in_lerobot(out)
    assert (len(data), data.fps, data[0]["task"]) == (199, approx(16.667, abs=1e-3), "Hit it | Tap it")
    assert (data[198]["observation.state"][0], data[198]["action"][0]) == (198, 199)
    assert numbers_shown(data, "left_camera", [0, 101, 198]) == [0, 101, 198]
    assert first_picture(out, "head_camera") == approx(RED, abs=8)


def test_robotwin_newer_layout_is_not_shifted_again(tmp_path, convert):
    arrays = {"vision/cam_head/colors": np.array([as_opencv_writes(RED)] * 3), "instructions": '["Hit it"]'}
    for value, kind in enumerate(("state", "action")):
        for side in ("left", "right"):
            arrays[f"{kind}/{side}_arm_joint_states"] = np.full((3, 7), value)
            arrays[f"{kind}/{side}_ee_joint_states"] = np.full((3, 1), value + 0.5)
    write_hdf5(tmp_path / "twin/episode0.hdf5", arrays)
    out = convert(tmp_path / "twin").out
    assert column(out, "action").tolist() == [([1] * 7 + [1.5]) * 2] * 3
    assert episodes(out)[0]["tasks"] == ["Hit it"]


def test_maniskill_sample(convert):
    data = open_in_lerobot(convert(sample("maniskill-panda-pickcube")).out)
    action = [-0.60281, -0.08812, 0.36419, 0.20036, 0.36697, -0.76167, -0.71396, 0.91033]
    assert (data.num_episodes, len(data), data.fps) == (2, 100, 20)
    assert data[0]["action"].numpy() == approx(action, abs=1e-5) == data[50]["action"].numpy()
    assert data[0]["extra.obs"].shape == (42,)
    assert episodes(convert(sample("maniskill-panda-pickcube"), "named", task="Pick").out)[0]["tasks"] == [
        "Pick"
    ]


def test_maniskill_drops_the_observation_after_the_last_action(tmp_path, convert):
    arrays = {
        "traj_0/actions": np.zeros((3, 4)),
        "traj_0/obs/agent/qpos": np.arange(4)[:, None] + np.zeros(9),
    }
    arrays["traj_0/obs/sensor_data/base_camera/rgb"] = np.array([numbered(step) for step in range(4)])
    write_hdf5(tmp_path / "demos/run.h5", arrays)
    listed = [{"episode_id": 0, "control_mode": "pd_ee_delta_pos", "success": True}]
    (tmp_path / "demos/run.json").write_text(
        json.dumps({"env_info": {"env_id": "PushCube-v1"}, "episodes": listed})
    )
    data = open_in_lerobot(convert(tmp_path / "demos").out)
    assert (
        numbers_shown(data, "base_camera") == [data[i]["observation.state"][0] for i in range(3)] == [0, 1, 2]
    )
    assert data[0]["task"] == "Push the cube to the target"


@pytest.mark.parametrize("kind", ["link", "storage"])
def test_hdf5_cannot_lead_to_another_file(tmp_path, convert, kind):
    write_aloha(tmp_path / "private.hdf5")
    write_aloha(tmp_path / "aloha/episode_0.hdf5")
    write_aloha(tmp_path / "aloha/episode_1.hdf5", action=None)
    with h5py.File(tmp_path / "aloha/episode_1.hdf5", "a") as file:
        if kind == "link":
            file["action"] = h5py.ExternalLink(tmp_path / "private.hdf5", "action")
        else:
            file.create_dataset("action", (6, 14), "u1", external=[(str(tmp_path / "private.hdf5"), 0, 84)])
    result = convert(tmp_path / "aloha")
    assert result.summary["episodes"] == 1 and "'action'" in reasons(result)[0]


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("action", (10**9, 14), "over the limit of 10,000,000"),
        ("observations/images/cam_high", (6, 50_000, 50_000, 3), "over the limit of 8192"),
    ],
)
def test_limits_are_checked_before_reading(tmp_path, convert, name, shape, message):
    write_aloha(tmp_path / "episode_0.hdf5", **{name: None})
    with h5py.File(tmp_path / "episode_0.hdf5", "a") as file:
        file.create_dataset(name, shape, "u1", chunks=True)
    with pytest.raises(InputError, match=message):
        convert(tmp_path / "episode_0.hdf5")
