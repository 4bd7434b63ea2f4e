"""A data set is changed with other tools, or gets a better card, and `ingest` comes to it again."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from embodia.datasets.convert import staging
from embodia.datasets.dataset import Dataset
from embodia.datasets.meta_files import fingerprint
from embodia.errors import InputError
from tests.datasets.helpers import (
    column,
    contents,
    convert,
    episodes,
    numbers_shown,
    open_in_lerobot,
    write_aloha,
)
from tests.stages.ingest_again import (
    as_first_release,
    as_lerobot,
    edit,
    notes,
    resumed_after_each_kill,
    write_recordings,
)

DATA = "data/chunk-000/file-000.parquet"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"


@pytest.fixture
def source(tmp_path):
    return write_recordings(tmp_path / "aloha")


@pytest.fixture
def later(tmp_path):
    return write_recordings(tmp_path / "later", [3])


@pytest.fixture
def out(tmp_path, source):
    return convert(source, tmp_path / "out", task="Fodl").out


def tasks(out):
    data = Dataset(out)
    return [data.task_at(number) for number in range(len(data.lengths))]


def correct_with_lerobot(out):
    from lerobot.datasets.dataset_tools import modify_tasks

    modify_tasks(open_in_lerobot(out), new_task="Fold", episode_tasks={1: "Drop"})
    return ["Fold", "Drop", "Fold"]


def correct_by_hand(out):
    pd.read_parquet(out / "meta/tasks.parquet").rename({"Fodl": "Fold"}).to_parquet(
        out / "meta/tasks.parquet"
    )
    return ["Fold"] * 3


@pytest.mark.parametrize("first", ["append", "repeat", "damage", "first release"])
@pytest.mark.parametrize("correct", [correct_with_lerobot, correct_by_hand])
def test_corrected_task_texts_stay(source, later, out, correct, first):
    expected = correct(out)
    corrected = contents(out)
    if first == "first release":
        as_first_release(out)
    elif first == "repeat":
        assert convert(source, out, task="Fodl").reused and contents(out) == corrected
    elif first == "damage":
        (out / DATA).write_bytes(b"damaged")
        convert(source, out, task="Fodl")
        assert tasks(out) == expected
    edit(out, 0, trim=(1, 3))
    convert(later, out, task="Pour", append=True)
    assert tasks(out) == [row["tasks"][0] for row in episodes(out)] == [*expected, "Pour"]
    assert Dataset(out).lengths.tolist() == [2, 5, 6, 7]


def set_column(path, name, values):
    table = pq.read_table(path)
    pq.write_table(table.drop_columns({name} & {*table.column_names}).append_column(name, values), path)


def set_key(path, key, value):
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        (DATA, lambda path: set_column(path, "action", pa.array([[0.5] * 14] * 15)), "the column action"),
        (DATA, lambda path: set_column(path, "reward", pa.array([1] * 15)), "the column reward"),
        (DATA, lambda path: pq.write_table(pq.read_table(path)[1:], path), "14 rows"),
        (EPISODES, lambda path: set_column(path, "success", pa.array([True] * 3)), "the column success"),
        (EPISODES, lambda path: set_column(path, "tasks", pa.array([["Drop"]] * 3)), "another task"),
        ("meta/info.json", lambda path: set_key(path, "robot_type", "other"), "robot_type"),
        ("meta/stats.json", lambda path: set_key(path, "action", {"mean": [0]}), "action.mean"),
    ],
)
def test_any_other_change_is_not_undone_unless_its_file_is_deleted(source, later, out, name, change, said):
    change(out / name)
    changed = contents(out)
    assert said in notes(convert(source, out, task="Fodl"))
    with pytest.raises(InputError, match=f"{name} was changed outside Embodia .*{said}"):
        convert(later, out, append=True)
    assert contents(out) == changed
    (out / name).unlink()
    assert convert(later, out, append=True).summary["episodes"] == 4


def write_card(path, camera="cam_high", start=0, **keys):
    def parts(source):
        arm = {"name": "arm", "size": 13, "start": start, "meaning": "joint_position", "unit": "deg"}
        hand = {"name": "hand", "size": 1, "start": 13, "meaning": "gripper", "open": 1, "closed": 0}
        return [arm | {"source": source}, hand | {"source": source}]

    cameras = [{"name": camera, "source": "observations/images/cam_high", "view": "head"}]
    card = {"format": "aloha", "robot": "mine", "fps": 50, "cameras": cameras}
    path.write_text(
        yaml.safe_dump(card | {"state": parts("observations/qpos"), "action": parts("action")} | keys)
    )
    return str(path)


@pytest.mark.parametrize("camera", ["cam_high", "top"])
def test_a_better_card_changes_only_the_description(tmp_path, source, later, out, camera, monkeypatch):
    card = write_card(tmp_path / "card.yaml", camera)
    fresh = convert(source, tmp_path / "fresh", task="Fodl", card=card).out
    before = fingerprint(out)
    with monkeypatch.context() as patch:
        patch.setattr(staging, "stage", lambda *_: pytest.fail("an episode was converted"))
        assert "cannot resume" in notes(convert(source, out, task="Fodl", card=card))
        assert contents(out) == contents(fresh) and fingerprint(out) != before
        assert convert(source, out, task="Fodl", card=card).reused
        assert convert(
            source, out, task="Fodl"
        ).reused  # the first command does not bring the usual card back
    convert(later, out, append=True)
    assert Dataset(out).embodiment.robot == "mine"
    assert numbers_shown(open_in_lerobot(out), camera, [0, 4, 15]) == [0, 16, 48]


def test_findings_follow_the_meanings(tmp_path):
    action = np.linspace(0, 0.1, 20)[:, None] + np.zeros(14)
    action[10:, 0] += 2
    write_aloha(tmp_path / "aloha/episode_0.hdf5", 20, action=action)
    out = tmp_path / "out"
    card = write_card(tmp_path / "card.yaml")
    for meaning, is_jump in [("joint_position", True), ("joint_velocity", False), ("joint_position", True)]:
        convert(tmp_path / "aloha", out, card=card, overrides={"action.arm.meaning": meaning})
        assert ("jump" in episodes(out)[0]["findings"]) == is_jump


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"fps": 25}, "its fps was 50.0, and is now 25.0"),
        ({"start": 1}, "column 0 of its state was column 0 of 'observations/qpos', and is now column 1"),
        ({"pictures": {"flip": "both"}}, r"are now observations/images/cam_high \(flip: both\)"),
        ({"state": []}, "its state had 14 columns, and now has 0"),
    ],
)
def test_a_card_that_changes_values_is_refused(tmp_path, source, out, keys, said):
    before = contents(out)
    with pytest.raises(InputError, match=said):
        convert(source, out, task="Fodl", card=write_card(tmp_path / "card.yaml", **keys))
    assert contents(out) == before and convert(source, out, task="Fodl").reused


def test_names_must_pick_the_columns_that_positions_did(tmp_path, source):
    theirs = as_lerobot(source, tmp_path / "theirs")
    names = json.loads((theirs / "meta/info.json").read_text())["features"]["action"]["names"]

    def ingest(**columns):
        part = {"name": "arm", "source": "action", "meaning": "other", **columns}
        card = write_card(tmp_path / "card.yaml", format="lerobot", cameras=[], state=[], action=[part])
        return convert(theirs, tmp_path / "out", card=card)

    before = column(ingest(size=2).out, "action")
    with pytest.raises(InputError, match="episode 0 other values in action"):
        ingest(names=names[1::-1])
    assert np.array_equal(column(ingest(names=names[:2]).out, "action"), before)


def test_an_append_cannot_describe_the_earlier_episodes(tmp_path, later, out):
    with pytest.raises(InputError, match=r"robot was aloha, and is now mine.*first apply"):
        convert(later, out, append=True, card=write_card(tmp_path / "card.yaml"))


@pytest.mark.slow
def test_a_kill_while_a_card_is_applied_is_resumed(tmp_path, source, out):
    options = {"task": "Fodl", "card": write_card(tmp_path / "card.yaml", "top")}
    clean = contents(convert(source, tmp_path / "clean", **options).out)
    resumed = resumed_after_each_kill(source, out, **options)
    assert len(resumed) > 10 and all(one == clean for one in resumed)
