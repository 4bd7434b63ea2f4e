import json
import shutil
import struct

import numpy as np
import pytest
from pytest import approx
from tensorboardX.record_writer import RecordWriter, masked_crc32c

from embodia.errors import InputError
from tests.datasets.helpers import column, episodes, jpeg, numbered, open_in_lerobot, reasons, sample

PREFIX = "gs://xembodiment_data/r2d2/r2d2-data-full/"
WIDTHS = {"joint_position": 7, "gripper_position": 1, "cartesian_position": 6, "joint_velocity": 7}
CAMERAS = ("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left")


def field(number, payload):
    """A length-delimited protobuf field."""
    length, size = len(payload), b""
    while length >= 128:
        size, length = size + bytes([length & 127 | 128]), length >> 7
    return bytes([number << 3 | 2]) + size + bytes([length]) + payload


def write_droid(folder, identities):
    """Three steps each. Every field of `action_dict` holds its own constant: 1, 2, 3 and 4."""
    numbers = {f"action_dict/{key}": np.full((3, n), i + 1) for i, (key, n) in enumerate(WIDTHS.items())}
    numbers |= {f"observation/{key}": np.zeros((3, n)) for key, n in WIDTHS.items()} | {
        "action": np.full((3, 7), 9)
    }
    images = {f"observation/{camera}": [jpeg(numbered(step)) for step in range(3)] for camera in CAMERAS}
    tensors = {
        k: {"tensor": {"dtype": "float64", "shape": {"dimensions": [str(v.shape[1])]}}}
        for k, v in numbers.items()
    }
    leaves = tensors | {key: {"image": {}} for key in images} | {"language_instruction": {"text": {}}}
    steps = {"sequence": {"feature": {"featuresDict": {"features": leaves}}}}
    tree = {"featuresDict": {"features": {"steps": steps, "episode_metadata/file_path": {"text": {}}}}}
    folder.mkdir(parents=True)
    (folder / "features.json").write_text(json.dumps(tree))
    splits = [{"name": "train", "shardLengths": [str(len(identities))]}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "droid", "splits": splits}))
    writer = RecordWriter(str(folder / "droid-train.tfrecord-00000-of-00001"))
    for identity in identities:
        lists = {f"steps/{key}": values for key, values in images.items()}
        lists["steps/language_instruction"] = [b""] * 3
        lists["episode_metadata/file_path"] = [f"{PREFIX}{identity}/trajectory.h5".encode()]
        features = {key: field(1, b"".join(field(1, v) for v in values)) for key, values in lists.items()}
        features |= {f"steps/{k}": field(2, field(1, v.astype("<f4").tobytes())) for k, v in numbers.items()}
        writer.write(
            field(1, b"".join(field(1, field(1, k.encode()) + field(2, v)) for k, v in features.items()))
        )
    writer.close()
    return folder / "droid-train.tfrecord-00000-of-00001"


def test_bridge_reads_back_through_lerobot(convert):
    result = convert(sample("rlds-bridge"), card="bridge")
    assert (result.summary["episodes"], result.summary["frames"]) == (50, 500)
    data = open_in_lerobot(result.out)
    first = data[0]
    assert first["task"] == "put cup from counter or drying rack into sink"
    assert first["action"].numpy() == approx([0, 0, 0, 0, 0, 0, 1], abs=1e-6)
    assert data[9]["action"].numpy() == approx(
        [-0.00242, 0.00071, -0.01139, -0.0186, 0.01706, -0.00228, 1], abs=1e-5
    )
    state = [0.23381, 0.11244, 0.17505, 0.10004, -0.21382, 0.21334, 1.00082]
    assert first["observation.state"].numpy() == approx(state, abs=1e-5)
    colour = first["observation.images.image_0"].numpy().mean(axis=(1, 2)) * 255
    assert colour == approx([123.1, 122.8, 114.7], abs=2)
    assert np.max(first["observation.images.image_3"].numpy()) < 0.02
    assert data[250]["task"] == "flip pot upright which is in sink"
    assert len(data.meta.tasks) == 4
    assert (first["extra.episode_metadata.episode_id"], data[250]["extra.episode_metadata.episode_id"]) == (
        5,
        3,
    )
    assert result.summary["findings"]["black_camera"] == 50


def test_droid_gives_joint_actions_not_cartesian_ones(convert):
    data = open_in_lerobot(convert(sample("made-rlds-droid-layout")).out)
    assert (data.num_episodes, data.num_frames, data.fps) == (2, 80, 15)
    joints = [-0.22013, -0.42092, -0.13414, -2.35191, -0.19847, 2.21424, 0.02766]
    assert data[0]["action"].numpy() == approx([*joints, 0], abs=1e-5)
    joints = [0.11352, -0.23027, 0.16093, -2.07222, 0.0852, 1.63154, 0.1774]
    assert data[40]["action"].numpy() == approx([*joints, 0], abs=1e-5)
    assert (data[0]["task"], data[40]["task"]) == ("", "Move the green towel to the right of the lid")
    assert data[0]["observation.images.wrist_image_left"].shape == (3, 180, 320)
    cartesian = [0.41801, -0.16656, 0.51652, 3.01323, -0.2795, -0.26325, 0]
    assert data[0]["extra.steps.action"].numpy() == approx(cartesian, abs=1e-5)
    assert list(data.meta.episodes["success"]) == [True, False]


def test_droid_action_comes_from_the_joint_command(tmp_path, convert):
    write_droid(tmp_path / "droid", ["LAB/success/2023-07-07/a"])
    assert column(convert(tmp_path / "droid").out, "action").tolist() == [[1] * 7 + [2]] * 3


def test_droid_success_is_the_episodes_not_the_folders(tmp_path, convert):
    write_droid(tmp_path / "success", ["LAB/success/2023-07-07/a", "LAB/failure/2023-07-07/a"])
    assert [row["success"] for row in episodes(convert(tmp_path / "success").out)] == [True, False]


def test_droid_takes_keep_ranges_and_annotations_from_a_folder(tmp_path, convert):
    kept, other = "LAB/success/2023-07-07/Fri_Jul__7_09:45:39_2023", "LAB/success/2023-07-07/b"
    write_droid(tmp_path / "droid", [kept, other])
    (labels := tmp_path / "labels").mkdir()
    key = f"{PREFIX}{kept}/recordings/MP4--{PREFIX}{kept}/trajectory.h5"
    (labels / "keep_ranges_1_0_1.json").write_text(json.dumps({key: [[1, 3]]}))
    (labels / "episode_id_to_path.json").write_text(json.dumps({"LAB+1": kept}))
    texts = {"LAB+1": {"language_instruction1": "Open it", "language_instruction2": "Pull it"}}
    (labels / "droid_language_annotations.json").write_text(json.dumps(texts))
    rows = episodes(convert(tmp_path / "droid", overrides={"droid_labels": str(labels)}).out)
    assert [(row["episode_id"], row["keep_ranges"], row["tasks"]) for row in rows] == [
        (kept, [[1, 3]], ["Open it | Pull it"]),
        (other, None, [""]),
    ]


def test_a_flipped_bit_and_a_cut_cost_only_their_records(tmp_path, convert):
    shard = write_droid(tmp_path / "droid", [f"LAB/success/2023-07-07/{name}" for name in "abcd"])
    data = bytearray(shard.read_bytes())
    data[100] ^= 1
    shard.write_bytes(data[: len(data) * 5 // 8])
    result = convert(tmp_path / "droid")
    assert [row["episode_id"][-1] for row in episodes(result.out)] == ["b"]
    checksum, cut, missing = reasons(result)
    assert "checksum" in checksum and "truncated inside" in cut and "3 of 4 records" in missing


def test_a_huge_record_is_refused_from_its_header(tmp_path, convert):
    shard = write_droid(tmp_path / "droid", ["LAB/success/2023-07-07/a"])
    length = struct.pack("<Q", 5 << 30)
    shard.write_bytes(length + struct.pack("<I", masked_crc32c(length)))
    with pytest.raises(InputError, match=r"5\.0 GiB, over the limit of 2 GiB"):
        convert(tmp_path / "droid")


def test_open_x_without_a_card_gets_a_draft_and_a_hint(tmp_path, convert):
    with pytest.raises(InputError, match=r"fit --card bridge\. .*Fill in lines"):
        convert(sample("rlds-bridge"))
    assert "steps/action: 10 rows of 7" in (tmp_path / "out.card.yaml").read_text()
    assert not (tmp_path / "out").exists()


def test_two_data_sets_in_one_folder_are_not_mixed(tmp_path, convert):
    write_droid(tmp_path / "both/a", ["LAB/success/2023-07-07/a"])
    shutil.copytree(tmp_path / "both/a", tmp_path / "both/b")
    with pytest.raises(InputError, match="several data sets"):
        convert(tmp_path / "both")
