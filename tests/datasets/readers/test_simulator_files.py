"""These tests cover what the files of Isaac Lab, robomimic and ManiSkill say about themselves."""

import json

import numpy as np
import pytest
from pytest import approx

from embodia.datasets.dataset import Dataset
from tests.datasets.helpers import RED, column, episodes, reasons, write_hdf5

STEPS = 3
REDS = np.array([RED] * (STEPS + 1))
RGBA = np.pad(REDS, [(0, 0)] * 3 + [(0, 1)], constant_values=255)


def rows(width, count=STEPS + 1):
    return np.arange(count * width, dtype=np.float32).reshape(count, width) / 100


def write_demo(path, arrays=None, attributes=None):
    arrays = {"actions": rows(7, STEPS)} | (arrays or {})
    write_hdf5(path, {f"data/demo_0/{name}": values[:STEPS] for name, values in arrays.items()}, attributes)
    return path


def write_trajectory(folder, arrays, task="PickCube-v1", mode="pd_joint_pos", **arguments):
    write_hdf5(folder / "run.h5", {f"traj_0/{name}": values for name, values in arrays.items()})
    about = {"env_id": task, "env_kwargs": arguments}
    listed = [{"episode_id": 0, "control_mode": mode}]
    (folder / "run.json").write_text(json.dumps({"env_info": about, "episodes": listed}))
    return folder


def first_picture(out, camera):
    picture = np.empty((1, *RED.shape), np.uint8)
    Dataset(out).decode(camera, 0, 0, picture)
    return picture[0]


@pytest.mark.parametrize(("dt", "decimation", "fps"), [(0.01, 2, 50), (0.008333333, 2, 60), (0.01, 8, 12.5)])
def test_isaac_labs_rate_follows_from_its_physics_step(tmp_path, convert, dt, decimation, fps):
    about = {"data/env_args": {"type": 2, "sim_args": {"dt": dt, "decimation": decimation}}}
    result = convert(write_demo(tmp_path / "demo.hdf5", attributes=about))
    assert Dataset(result.out).embodiment.fps == fps
    assert not any("rate" in note for note in result.summary["notes"])


@pytest.mark.parametrize(("version", "form"), [({}, "quat_wxyz"), ({"format_version": 1}, "quat_xyzw")])
def test_isaac_labs_version_gives_the_order_of_quaternions(tmp_path, convert, version, form):
    pose = {"obs/eef_pos": rows(3), "obs/eef_quat": rows(4)}
    out = convert(write_demo(tmp_path / "demo.hdf5", pose, {"data/env_args": {"type": 2}} | version)).out
    assert Dataset(out).embodiment.state[1].rotation == form


def controlled(delta):
    return {"data/env_args": {"env_kwargs": {"controller_configs": {"control_delta": delta}}}}


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"data/env_args": {"type": 2}}, {"data/env_args": {"type": 2}, "format_version": 1}, "xyzw"),
        (controlled(True), controlled(False), "absolute"),
    ],
)
def test_a_file_with_other_conventions_is_set_aside(tmp_path, convert, first, second, cause):
    write_demo(tmp_path / "demos/a.hdf5", attributes=first)
    write_demo(tmp_path / "demos/b.hdf5", attributes=second)
    [reason] = reasons(convert(tmp_path / "demos"))
    assert cause in reason


def test_pictures_marked_as_opengls_are_set_upright(tmp_path, convert):
    pictures = REDS.copy()
    pictures[:, :16] = 0
    about = {"data/macros_image_convention": "opengl"}
    out = convert(write_demo(tmp_path / "demo.hdf5", {"obs/front_image": pictures}, about)).out
    assert first_picture(out, "front")[0] == approx(RED[0], abs=8)


@pytest.mark.parametrize(
    "pictures",
    [
        RGBA,
        (RGBA / 255).astype(np.float16),
        REDS.astype(np.float32),
        REDS.astype(np.int32),
        REDS.transpose(0, 3, 1, 2),
        REDS.transpose(0, 3, 1, 2) / 255,
    ],
)
def test_colours_are_read_in_any_layout(tmp_path, convert, pictures):
    arrays = {"actions": rows(8, STEPS), "obs/sensor_data/base_camera/Color": pictures}
    out = convert(write_trajectory(tmp_path / "demos", arrays)).out
    assert first_picture(out, "base_camera") == approx(RED, abs=8)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("front_depth", REDS[..., :1] / 100, "depth maps"),
        ("distance_to_image_plane", REDS[..., 0] / 100, "depth maps"),
        ("front/Position", RGBA / 255, "depth maps"),
        ("front/segmentation", REDS[..., :1], "segmentation"),
        ("pointcloud/xyzw", np.zeros((4, 500, 4)), "point clouds"),
        ("table_cam", REDS / 255 - 0.5, "normalised"),
    ],
)
def test_what_is_no_rgb_picture_is_named_with_its_cause(tmp_path, convert, name, values, cause):
    result = convert(write_demo(tmp_path / "demo.hdf5", {f"obs/{name}": values}))
    [note] = [note for note in result.summary["notes"] if name in note]
    assert cause in note and not Dataset(result.out).embodiment.cameras


@pytest.mark.parametrize(
    ("task", "arrays", "robot"),
    [
        ("Lift-v1", {"obs/agent/qpos": rows(6), "env_states/articulations/so101": rows(25)}, "so101"),
        ("PickCubeSO100-v1", {"obs": np.hstack([rows(6), rows(30)])}, "so100"),
        ("Lift-v1", {"obs/agent/qpos": rows(6)}, "unknown"),
        (
            "Lift-v1",
            {
                "obs/state": rows(30),
                "env_states/articulations/koch": np.hstack([rows(13), rows(6), -rows(6)]),
            },
            "koch",
        ),
    ],
)
def test_maniskill_assumes_no_panda(tmp_path, convert, task, arrays, robot):
    out = convert(write_trajectory(tmp_path / "demos", arrays | {"actions": rows(6, STEPS)}, task)).out
    assert Dataset(out).embodiment.robot == robot
    assert column(out, "observation.state") == approx(rows(6, STEPS))
    assert column(out, "action") == approx(rows(6, STEPS))


def test_maniskills_robots_lie_side_by_side(tmp_path, convert):
    arrays = {"actions/so100-0": rows(6, STEPS), "actions/panda-1": -rows(8, STEPS)}
    out = convert(write_trajectory(tmp_path / "demos", arrays, robot_uids=["so100", "panda"])).out
    assert Dataset(out).embodiment.robot == "so100+panda"
    assert column(out, "action") == approx(np.hstack(list(arrays.values())))


@pytest.mark.parametrize(
    ("task", "arguments", "fps"),
    [
        ("PickCube-v1", {"sim_config": {"control_freq": 30}}, 30),
        ("PickCube-v1", {"sim_cfg": {"control_freq": 25}}, 25),
        ("PickCube-v1", {"sim_config": None}, 20),
        ("PutCarrotOnPlateInScene-v1", {}, 5),
    ],
)
def test_maniskills_rate_and_success(tmp_path, convert, task, arguments, fps):
    arrays = {"actions": rows(8, STEPS), "success": np.array([False, False, True])}
    out = convert(write_trajectory(tmp_path / "demos", arrays, task, **arguments)).out
    assert (Dataset(out).embodiment.fps, episodes(out)[0]["success"]) == (fps, True)
