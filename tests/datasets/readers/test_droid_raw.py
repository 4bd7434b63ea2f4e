import json

import numpy as np
from pytest import approx

from tests.datasets import helpers
from tests.datasets.helpers import episodes, numbered, numbers_shown, open_in_lerobot, reasons

SERIALS = {"wrist": "13263313", "ext1": "24400334", "ext2": "29838012"}
FOLDER = "LAB/success/2023-07-07/Fri_Jul__7_09:45:39_2023"


def write_episode(folder, rows, frames, metadata=True, paused=(), **arrays):
    steps, times = np.arange(rows), 1688723139000 + 70 * np.arange(rows)
    arrays = {
        "action/joint_position": steps[:, None] + np.zeros(7),
        "action/gripper_position": steps / 100,
        "observation/robot_state/joint_positions": np.zeros((rows, 7)),
        "observation/robot_state/gripper_position": np.zeros(rows),
        "observation/controller_info/movement_enabled": ~np.isin(steps, paused),
        "observation/timestamp/control/step_start": times,
    } | arrays
    for number, (role, serial) in enumerate(SERIALS.items()):
        arrays[f"observation/camera_type/{serial}"] = np.full(rows, role != "wrist", int)
        arrays[f"observation/timestamp/cameras/{serial}_estimated_capture"] = times - 20
        pictures = [numbered(50 * number + step) for step in range(frames)]
        helpers.write_video(folder / f"recordings/MP4/{serial}.mp4", pictures, fps=60)
    helpers.write_hdf5(folder / "trajectory.h5", arrays, {"user": "PRIVATE"})
    about = {f"{role}_cam_serial": serial for role, serial in SERIALS.items()}
    about |= {"uuid": "LAB+1", "user": "PRIVATE", "current_task": "Do anything"}
    if metadata:
        (folder / "metadata_LAB+1.json").write_text(json.dumps(about))


def test_video_one_frame_short_is_trimmed_and_more_is_refused(tmp_path, convert):
    write_episode(tmp_path / "raw/a", rows=10, frames=9)
    write_episode(tmp_path / "raw/b", rows=10, frames=5)
    result = convert(tmp_path / "raw")
    data = open_in_lerobot(result.out)
    assert (
        [data[i]["action"][0] for i in range(len(data))]
        == numbers_shown(data, "wrist_image_left")
        == [*range(9)]
    )
    assert any("one frame short" in note for note in result.summary["notes"])
    assert "'action/joint_position' has 10" in reasons(result)[0] and "'wrist' has 5" in reasons(result)[0]


def test_video_that_claims_60_fps_is_copied_at_the_true_rate(tmp_path, convert):
    write_episode(tmp_path / "raw" / FOLDER, rows=30, frames=30)
    result = convert(tmp_path / "raw", card="droid")
    data = open_in_lerobot(result.out)
    assert data[29]["timestamp"] == approx(29 / 15)
    assert numbers_shown(data, "exterior_image_2_left") == [*range(100, 130)]
    original = tmp_path / "raw" / FOLDER / "recordings/MP4/29838012.mp4"
    assert helpers.packets(helpers.video_of(result.out, "exterior_image_2_left")) == helpers.packets(original)
    assert result.summary["worst_skew"] == approx(0.02)
    assert not any(b"PRIVATE" in file for file in helpers.contents(result.out).values())


def test_side_files_are_optional(tmp_path, convert):
    write_episode(tmp_path / "raw/a", rows=4, frames=4)
    (tmp_path / "raw/a/recordings/MP4/13263313_timestamps.json").write_text("[1, 2, 3, 4]")
    write_episode(tmp_path / "raw/b", rows=4, frames=4, metadata=False)
    out = convert(tmp_path / "raw").out
    assert numbers_shown(open_in_lerobot(out), "exterior_image_1_left") == [50, 51, 52, 53] * 2
    times = helpers.column(out, "extra.observation.timestamp.cameras.wrist_estimated_capture")
    assert times.tolist() == [1688723138980 + 70 * step for step in range(4)] * 2


def test_labels_in_the_source_are_found_and_ranges_skip_pauses(tmp_path, convert):
    write_episode(tmp_path / "raw" / FOLDER.replace(":", "_"), rows=10, frames=10, paused=(0, 1))
    key = f"gs://bucket/{FOLDER}/recordings/MP4--gs://bucket/{FOLDER}/trajectory.h5"
    (tmp_path / "raw/keep_ranges_1_0_1.json").write_text(json.dumps({key: [[1, 5]]}))
    texts = {"LAB+1": {"language_instruction1": "Open the drawer"}}
    (tmp_path / "raw/droid_language_annotations.json").write_text(json.dumps(texts))
    [row] = episodes(convert(tmp_path / "raw").out)
    assert (row["keep_ranges"], row["tasks"], row["success"]) == ([[3, 7]], ["Open the drawer"], True)


def test_real_droid_values_come_through_with_no_false_jump(tmp_path, convert):
    real = json.loads((helpers.sample("droid-values-json") / "annotation/train/6.json").read_text())
    arrays = {
        "action/joint_position": real["action.joint_position"],
        "action/gripper_position": real["action.gripper_position"],
        "observation/robot_state/joint_positions": real["observation.state.joint_position"],
    }
    write_episode(tmp_path / "raw/a", rows=117, frames=117, **arrays)
    result = convert(tmp_path / "raw")
    joints = [0.10966, -0.41556, -0.00578, -2.27792, 0.13532, 1.81798, -0.17933]
    assert open_in_lerobot(result.out)[0]["action"][:7].numpy() == approx(joints, abs=1e-5)
    assert "jump" not in result.summary["findings"]


def test_a_fourth_camera_and_another_rate_are_named(tmp_path, convert):
    arrays = {
        "observation/camera_type/31000000": np.ones(4, int),
        "observation/timestamp/control/step_start": 1688723139000 + 100 * np.arange(4),
    }
    write_episode(tmp_path / "raw/a", rows=4, frames=4, **arrays)
    notes = " ".join(convert(tmp_path / "raw").summary["notes"])
    assert "'31000000' is not kept: only one wrist camera and two exterior" in notes
    assert "The files say 10 Hz" in notes
