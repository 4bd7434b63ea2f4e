"""The card that a LeRobot data set gets, when it is ingested and when it is used where it lies."""

import json
from itertools import islice

import numpy as np
import pytest

from embodia.datasets.card import load_card
from embodia.datasets.convert.sources import open_source
from embodia.datasets.dataset import Dataset
from embodia.datasets.readers.lerobot import LeRobotReader
from embodia.errors import InputError
from embodia.platform.storage import Source
from tests.datasets.helpers import column, episodes, reasons
from tests.datasets.lerobot_sets import (
    DATA,
    EPISODES,
    FRONT,
    add_images,
    declare,
    edit_table,
    read_info,
    shown,
    write_set,
)

MOTORS = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
POSITIONS = [f"{motor}.pos" for motor in MOTORS]


def card_of(root, name=None):
    return open_source(Source(root), name).card


def names_of(result, key="action"):
    return read_info(result.out)["features"][key]["names"]


def write_card(path, *parts):
    action = [
        {"name": f"p{n}", "meaning": "other", "source": "action"} | part for n, part in enumerate(parts)
    ]
    path.write_text(json.dumps({"format": "lerobot", "robot": "arm", "fps": 10, "action": action}))
    return str(path)


@pytest.mark.parametrize(
    "swapped",
    [
        [["b", "a"]],
        [["b"], ["a"]],
        {"motors": ["b", "a"]},
        {"x": ["b"], "y": ["a"]},
        {"a": 1, "b": 0},
        {"1": "a", "0": "b"},
    ],
)
def test_every_form_of_names_puts_the_columns_in_one_order(tmp_path, convert, swapped):
    write_set(tmp_path / "rec/monday", [2], names=[["a", "b"]], cameras=())
    write_set(tmp_path / "rec/tuesday", [2], "v2.1", names=swapped, cameras=())
    result = convert(tmp_path / "rec")
    assert names_of(result) == ["a", "b"]
    assert column(result.out, "action").tolist() == [[0, 100], [1, 101], [100, 0], [101, 1]]


def test_an_so_card_does_not_take_six_of_seven_unknown_motors(tmp_path):
    root = write_set(tmp_path / "rec", names=list("abcdefg"), width=7, cameras=())
    with pytest.raises(InputError, match="7 values a row"):
        card_of(root, "so101")


def test_names_that_do_not_fit_are_named_in_a_note(tmp_path, convert):
    result = convert(write_set(tmp_path / "rec", names=["a", "b", "c"], cameras=()))
    assert any("names of 'action' are not kept" in note for note in result.summary["notes"])


def test_start_and_size_keep_the_names_and_what_is_left_out_is_named(tmp_path, convert):
    root = write_set(tmp_path / "rec", names=["a", "b", "c"], width=3)
    result = convert(root, card=write_card(tmp_path / "card.yaml", {"start": 1, "size": 2}))
    assert names_of(result) == ["b", "c"]
    assert names_of(result, "extra.observation.state") == ["a", "b", "c"]
    assert any(f"'{FRONT}' is not kept" in note for note in result.summary["notes"])


def test_start_and_size_do_not_mix_columns_in_another_order(tmp_path, convert):
    write_set(tmp_path / "rec/monday", [2, 2], cameras=())
    write_set(tmp_path / "rec/tuesday", [2], names=["b", "a"], cameras=())
    result = convert(tmp_path / "rec", card=write_card(tmp_path / "card.yaml", {"size": 2}))
    assert reasons(result)[0].startswith("'action' has b, a where the others have a, b.")
    by_name = convert(tmp_path / "rec", "named", card=write_card(tmp_path / "card.yaml", {"names": ["a"]}))
    assert column(by_name.out, "extra.observation.state")[4].tolist() == [100, 0]


@pytest.mark.parametrize(
    ("key", "picture", "format", "feature"),
    [
        ("top", np.full((32, 48), 900, np.uint16), "PNG", {"shape": [32, 48, 1]}),
        ("top", np.full((32, 48), 900, np.uint16), "PNG", {"shape": [32, 48, 3]}),
        ("top", np.full((32, 48), 0.9, np.float32), "TIFF", {"shape": [32, 48]}),
        (
            "top",
            np.zeros((32, 48, 3), np.uint8),
            "PNG",
            {"shape": [32, 48, 3], "info": {"is_depth_map": True}},
        ),
        ("top_depth", np.zeros((32, 48, 3), np.uint8), "PNG", {"shape": [32, 48, 3]}),
    ],
)
def test_depth_is_no_camera_and_is_named(tmp_path, convert, key, picture, format, feature):
    root = write_set(tmp_path / "rec", [2])
    add_images(root, f"observation.images.{key}", picture, format, **feature)
    result = convert(root)
    assert [camera.name for camera in Dataset(result.out).embodiment.cameras] == ["front"]
    assert any(f"images.{key}' is not kept" in note for note in result.summary["notes"])
    assert Dataset(root).embodiment == Dataset(result.out).embodiment


def test_a_grey_camera_is_a_camera_and_needs_ingest(tmp_path):
    root = write_set(tmp_path / "rec", [2])
    add_images(root, "observation.images.infrared", np.zeros((32, 48), np.uint8), shape=[32, 48, 1])
    assert [camera.name for camera in card_of(root).cameras] == ["front", "infrared"]
    with pytest.raises(InputError, match=f"embodia ingest {root} {root}-ingested$"):
        Dataset(root)


@pytest.mark.parametrize(
    ("robot_type", "names", "robot"),
    [
        ("so100", [f"main_{motor}" for motor in MOTORS], "so100"),
        ("so100_follower", POSITIONS, "so100"),
        ("SO-101", ["motors"], "so101"),
        ("so101_follower", POSITIONS, "so101"),
        ("so_follower", POSITIONS, "so101"),
    ],
)
def test_an_so_arm_is_known_by_its_robot_type(tmp_path, robot_type, names, robot):
    card = card_of(write_set(tmp_path / "rec", [2], names=names, width=6, robot_type=robot_type))
    assert (card.robot, card.fps, [camera.name for camera in card.cameras]) == (robot, 10, ["front"])
    parts = [(part.size, part.meaning, part.unit, part.open) for part in card.action]
    assert parts == [(5, "joint_position", "unknown", None), (1, "gripper", "percent", 100)]
    assert ("robot" in card.assumed) == (robot_type == "so_follower")


def test_two_so_arms_in_any_order(tmp_path, convert):
    names = [f"{side}_{name}" for side in ("right", "left") for name in POSITIONS]
    root = write_set(tmp_path / "rec", [2], names=names, width=12, cameras=(), robot_type="bi_so100_follower")
    result = convert(root)
    assert (Dataset(result.out).embodiment.robot, names_of(result)) == ("bi_so100", names[6:] + names[:6])
    assert column(result.out, "action")[0].tolist() == [*range(600, 1200, 100), *range(0, 600, 100)]


def test_an_so_arm_that_is_commanded_by_its_pose_gets_no_joints(tmp_path):
    root = write_set(tmp_path / "rec", [2], names=[*"xyzabc"], width=6, cameras=(), robot_type="so100")
    assert [part.meaning for part in card_of(root).action] == ["other"]


def test_the_so101_card_takes_the_data_sets_cameras(tmp_path):
    root = write_set(tmp_path / "rec", [2], names=POSITIONS, width=6, cameras=["observation.images.laptop"])
    for card in (card_of(root, "so101"), Dataset(root, load_card("so101")).card):
        assert (card.robot, card.fps, [camera.name for camera in card.cameras]) == ("so101", 10, ["laptop"])


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("robot_type", ["arm", "so101"])
def test_without_a_card_a_data_set_is_the_same_where_it_lies(tmp_path, convert, version, robot_type):
    root = write_set(tmp_path / "rec", [3, 4], version, POSITIONS[::-1], 6, robot_type=robot_type)
    in_place = Dataset(root)
    ingested = Dataset(convert(root).out)
    assert in_place.embodiment == ingested.embodiment
    assert in_place.column_names("action") == ingested.column_names("action")
    assert np.array_equal(in_place.rows["action"], ingested.rows["action"])
    assert in_place.read_episode(1)["action"][0, 0] == (503 if robot_type == "so101" else 3)
    assert (shown(in_place), in_place.task_at(1)) == ([*range(7)], "pick")
    assert Dataset(root, in_place.card).fingerprint == in_place.fingerprint


@pytest.fixture
def droid(tmp_path):
    card = load_card("cosmos3-droid")
    for outcome in ("failure", "success"):
        root = write_set(tmp_path / "droid" / outcome, [2, 2], cameras=[one.source for one in card.cameras])
        for part in card.action + card.state:
            edit_table(root / DATA, {part.source: [[0.0] * part.size] * 4})
            declare(root, part.source, dtype="float32", shape=[part.size])
    return tmp_path / "droid"


def test_a_limit_takes_successes_and_failures_in_turns(droid):
    reader = open_source(Source(droid)).reader
    taken = [(entry.file[:7], entry.label) for entry in islice(reader.episodes_for_limit(), 3)]
    assert taken == [("success", "episode 0"), ("failure", "episode 0"), ("success", "episode 1")]
    assert [entry.file[:7] for entry in reader.episodes()] == ["failure"] * 2 + ["success"] * 2


def test_a_limit_keeps_the_failures_that_were_stored_first(droid, convert, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr(LeRobotReader, "episodes_for_limit", LeRobotReader.episodes)
        convert(droid, limit=2)
    assert convert(droid, limit=2).reused
    assert [row["success"] for row in episodes(convert(droid, limit=3).out)] == [False, False, True]


def test_a_note_says_why_keep_ranges_are_not_applied(droid, convert):
    edit_table(
        droid / "success" / EPISODES, {"episode_id": [f"LAB/success/2023-07-07/{name}" for name in "ab"]}
    )
    notes = " ".join(convert(droid).summary["notes"])
    assert "does not say which recording an episode is" in notes
    assert "Give its folder with --set droid_labels=FOLDER" in notes
    with pytest.raises(InputError, match=r"a folder of data sets\. .*embodia ingest"):
        Dataset(droid)
