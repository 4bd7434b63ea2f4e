import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx

from embodia.errors import InputError
from tests.datasets import helpers
from tests.datasets.helpers import (
    column,
    episodes,
    numbered,
    numbers_shown,
    open_in_lerobot,
    packets,
    reasons,
    sample,
)

EPISODES = "meta/episodes/chunk-000/file-000.parquet"
DATA = "data/chunk-000/file-000.parquet"


def write_with_lerobot(
    root, lengths, cameras=("observation.images.top",), dtype="video", vectors=None, codec="h264"
):
    """Each frame's picture and numbers hold its place in the whole data set."""
    from lerobot.configs.video import RGBEncoderConfig
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    vectors = vectors or {"action": ["pan", "lift"], "observation.state": ["pan", "lift"]}
    features = {
        key: {"dtype": "float32", "shape": (len(names),), "names": names} for key, names in vectors.items()
    }
    features |= {
        key: {"dtype": dtype, "shape": (64, 64, 3), "names": ["height", "width", "channels"]}
        for key in cameras
    }
    encoder = RGBEncoderConfig(vcodec=codec)
    data = LeRobotDataset.create(
        "local/made",
        15,
        features,
        root=root,
        rgb_encoder=encoder,
        streaming_encoding=dtype == "video",
        encoder_drop_on_full=False,
    )
    steps = iter(range(sum(lengths)))
    for episode, length in enumerate(lengths):
        for _, step in zip(range(length), steps, strict=False):
            frame = {key: np.full(len(names), step, np.float32) for key, names in vectors.items()}
            data.add_frame(
                frame | {key: numbered(step, 64, 64) for key in cameras} | {"task": f"task {episode}"}
            )
        data.save_episode()
    data.finalize()
    return root


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return write_with_lerobot(tmp_path_factory.mktemp("lerobot") / "made", [9, 15, 12])


@pytest.fixture
def copied(made, tmp_path):
    return shutil.copytree(made, tmp_path / "copied")


def edit_table(path, **columns):
    table = pq.read_table(path)
    pq.write_table(pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns), path)


def edit_info(root, **changes):
    (root / "meta/info.json").write_text(
        json.dumps(json.loads((root / "meta/info.json").read_text()) | changes)
    )


def test_v20_sample_keeps_its_values_and_its_very_packets(convert):
    source = sample("lerobot-v20-gr1-picknplace")
    result = convert(source)
    data = open_in_lerobot(result.out)
    assert (data.fps, list(data.meta.episodes["length"])) == (20, [416, 470, 470, 412, 328])
    action = [-0.01077, 0.10493, 0.04159, -2.09762, -0.01782, -0.03339, -0.00985, -1.5]
    assert data[0]["action"][:8].numpy() == approx(action, abs=1e-5)
    assert data[0]["action"].shape == data[0]["observation.state"].shape == (44,)
    assert data[0]["task"] == "pick the pear from the counter and place it in the plate"
    assert data[2095]["observation.images.ego_view"].shape == (3, 256, 256)
    original = source / "videos/chunk-000/observation.images.ego_view/episode_000003.mp4"
    assert packets(helpers.video_of(result.out, "ego_view", 3)) == packets(original)
    assert any("egoview" in note for note in result.summary["notes"])
    assert result.summary["findings"] == {}


@pytest.mark.parametrize("name", ["v21-tiny", "v21-tiny-images", "v30-tiny"])
def test_off_standard_samples(convert, name):
    data = open_in_lerobot(convert(sample(f"lerobot-{name}-thirdparty")).out)
    assert (data.num_episodes, len(data), data.fps) == (2, 6, 10)
    assert (data[0]["action"], data[5]["task"]) == (0, "pick cube")
    assert data[5]["observation.images.cam"].shape == (3, 64, 64)


def test_a_video_is_found_by_its_own_file_number(tmp_path, convert):
    source = shutil.copytree(
        sample("lerobot-v30-tiny-thirdparty"), tmp_path / "copied", copy_function=shutil.copyfile
    )
    for file in (0, 1):
        helpers.write_video(
            helpers.video_of(source, "cam", file), [numbered(10 * file + n) for n in range(3)]
        )
    assert numbers_shown(open_in_lerobot(convert(source).out), "cam") == [0, 1, 2, 10, 11, 12]


def test_the_damaged_droid_sample_has_its_defects_named(convert):
    with pytest.raises(InputError) as error:
        convert(sample("lerobot-v30-cosmos3-droid"))
    for defect in (
        "'action.joint_position' has one value a row, and the card needs 7",
        "'observation.state.joint_positions' has one value a row",
        "missing from videos/observation.image.wrist_image_left",
        "missing from videos/observation.image.exterior_image_1_left",
    ):
        assert defect in str(error.value)


def test_what_is_whole_in_the_damaged_droid_sample_can_be_taken(tmp_path, convert):
    (tmp_path / "card.yaml").write_text("""
        format: lerobot
        robot: panda
        fps: 15
        cameras: [{name: side, source: observation.image.exterior_image_2_left}]
        state: [{name: pose, meaning: other, size: 6, source: observation.state.cartesian_position}]
        action: [{name: joint, meaning: other, size: 1, source: action.joint_position}]
    """)
    data = open_in_lerobot(convert(sample("lerobot-v30-cosmos3-droid"), card=str(tmp_path / "card.yaml")).out)
    pose = [0.3728, 0.19077, 0.43717, 2.94387, -0.05018, -0.18919]
    assert data[0]["observation.state"].numpy() == approx(pose, abs=1e-5)
    assert (len(data), data[0]["action"], data[0]["task"]) == (722, approx(0.08103, abs=1e-5), "")


@pytest.mark.parametrize("codec", ["h264", "libsvtav1"])
def test_episodes_that_share_a_video_are_cut_exactly_and_copied(tmp_path, convert, codec):
    source = write_with_lerobot(tmp_path / "made", [9, 15, 12], codec=codec)
    out = convert(source).out
    data = open_in_lerobot(out)
    assert numbers_shown(data, "top") == column(out, "action")[:, 0].tolist() == [*range(36)]
    copies = [packet for episode in range(3) for packet in packets(helpers.video_of(out, "top", episode))]
    assert copies == packets(helpers.video_of(source, "top"))
    assert (data[9]["task"], data.features["action"]["names"]) == ("task 1", ["pan", "lift"])


def test_a_cut_between_keyframes_is_exact_too(copied, convert):
    pictures = [numbered(step, 64, 64) for step in range(36)]
    helpers.write_video(helpers.video_of(copied, "top"), pictures, fps=15, g="20", bf="3", sc_threshold="0")
    assert numbers_shown(open_in_lerobot(convert(copied).out), "top") == [*range(36)]


def test_image_episodes_with_scrambled_row_ranges(tmp_path, convert):
    source = write_with_lerobot(tmp_path / "made", [3, 5, 4], dtype="image")
    edit_table(source / EPISODES, dataset_from_index=[0, 0, 5], dataset_to_index=[3, 5, 9])
    out = convert(source).out
    assert [(row["dataset_from_index"], row["dataset_to_index"]) for row in episodes(out)] == [
        (0, 3),
        (3, 8),
        (8, 12),
    ]
    assert numbers_shown(open_in_lerobot(out), "top") == [*range(12)]


def test_an_episode_that_points_at_the_previous_file(copied, convert):
    table = pq.read_table(copied / DATA)
    pq.write_table(table[:24], copied / DATA)
    pq.write_table(table[24:], copied / "data/chunk-000/file-001.parquet")
    assert column(convert(copied).out, "action")[:, 0].tolist() == [*range(36)]


@pytest.mark.parametrize("name", [DATA, EPISODES])
def test_parquet_without_its_footer_is_named(copied, convert, tmp_path, name):
    (copied / name).write_bytes((copied / name).read_bytes()[:-8])
    with pytest.raises(InputError, match=f"{name}.* truncated"):
        convert(copied)
    assert not (tmp_path / "out/meta/info.json").exists()


@pytest.mark.parametrize("key", ["data_path", "video_path"])
@pytest.mark.parametrize("path", ["../made/x", "/{video_key}", "videos/../../x"])
def test_a_path_in_the_metadata_cannot_lead_outside(copied, convert, key, path):
    edit_info(copied, **{key: path})
    with pytest.raises(InputError, match="outside the data set"):
        convert(copied)


def test_a_playlist_in_place_of_a_video_is_not_followed(copied, convert, tmp_path):
    video = helpers.video_of(copied, "top")
    video.rename(video.with_name("other.mp4"))
    video.write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(InputError, match=r"file-000\.mp4 is truncated or damaged"):
        convert(copied)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a user's file was unpickled",)


def test_pickles_are_left_alone(copied, convert):
    edit_table(copied / DATA, objects=[pickle.dumps(Trap())] * 36)
    assert convert(copied).summary["frames"] == 36


def test_a_length_that_disagrees_sets_one_episode_aside(copied, convert):
    edit_table(copied / EPISODES, length=[9, 14, 12])
    assert reasons(convert(copied)) == ["it has 15 rows, and the metadata says 14."]


def test_cosmos3_droid_has_two_halves_and_an_unflipped_gripper(tmp_path, convert):
    cameras = [
        f"observation.image.{name}_left" for name in ("wrist_image", "exterior_image_1", "exterior_image_2")
    ]
    vectors = {"observation.state.joint_positions": [*"abcdefg"], "action.joint_position": [*"abcdefg"]}
    vectors |= {"observation.state.gripper_position": ["g"], "action.gripper_position": ["g"]}
    write_with_lerobot(tmp_path / "droid/failure", [3], cameras, vectors=vectors)
    shutil.copytree(tmp_path / "droid/failure", tmp_path / "droid/success")
    edit_table(tmp_path / "droid/success" / EPISODES, episode_id=["LAB/success/2023-07-07/a"])
    key = "gs://b/LAB/success/2023-07-07/a/recordings/MP4--gs://b/LAB/success/2023-07-07/a/trajectory.h5"
    (tmp_path / "droid/keep_ranges_1_0_1.json").write_text(json.dumps({key: [[0, 2]]}))
    out = convert(tmp_path / "droid").out
    assert [(row["success"], row["keep_ranges"]) for row in episodes(out)] == [
        (False, None),
        (True, [[0, 2]]),
    ]
    assert column(out, "action")[:3].tolist() == [[step] * 8 for step in range(3)]


def test_lerobots_port_of_droid(tmp_path, convert):
    cameras = [f"observation.images.{name}_left" for name in ("wrist", "exterior_1", "exterior_2")]
    vectors = {"observation.state": [*"abcdefgh"], "action": [*"abcdefgh"]}
    source = write_with_lerobot(tmp_path / "droid", [2, 2], cameras, vectors=vectors)
    edit_table(
        source / DATA, is_episode_successful=[False] * 2 + [True] * 2, language_instruction_2=["again"] * 4
    )
    rows = episodes(convert(source).out)
    assert [(row["success"], *row["tasks"]) for row in rows] == [
        (False, "task 0 | again"),
        (True, "task 1 | again"),
    ]
