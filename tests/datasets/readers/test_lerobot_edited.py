"""Data sets that were edited or merged, and metadata that contradicts itself."""

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest

from embodia.datasets.convert.sources import open_source
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Edit, Edits
from embodia.errors import InputError
from embodia.platform.storage import Source
from tests.datasets.helpers import column, episodes, numbers_shown, open_in_lerobot, reasons
from tests.datasets.lerobot_sets import (
    DATA,
    EPISODES,
    FRONT,
    declare,
    edit_table,
    shown,
    v2_table,
    v2_video,
    write_frames,
    write_set,
    write_table,
)
from tests.datasets.readers.test_lerobot import write_with_lerobot

START, END = (f"videos/{FRONT}/{side}_timestamp" for side in ("from", "to"))


def frames_of(result):
    """The frames that a data set holds, whose numbers and pictures must agree."""
    frames = column(result.out, "action")[:, 0].tolist()
    assert shown(Dataset(result.out)) == frames
    return frames


def problems(root):
    return " ".join(open_source(Source(root)).problems())


def notes(result):
    return " ".join(result.summary["notes"])


@pytest.mark.parametrize("surplus", [1, 5])
def test_a_video_that_is_longer_than_its_table(tmp_path, convert, surplus):
    root = write_set(tmp_path / "rec", version="v2.1")
    write_frames(v2_video(root, 0), [*range(6), *[99] * surplus])
    result = convert(root)
    assert frames_of(result) == [*range(12)]
    assert "more pictures than there are rows" in notes(result)


def test_a_video_that_is_shorter_than_its_table(tmp_path, convert):
    root = write_set(tmp_path / "rec", version="v2.1")
    write_frames(v2_video(root, 0), range(5))
    result = convert(root)
    assert frames_of(result) == [*range(6, 12)]
    assert "5 pictures for 6 rows, and none at 0.500 s" in reasons(result)[0]


@pytest.mark.parametrize("kept", [[2, 3, 4, 5], [0, 1, 4, 5], [0, 2, 4]])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_rows_that_were_deleted_take_their_pictures_along(tmp_path, convert, kept, version):
    root = write_set(tmp_path / "rec", version=version)
    if version == "v3.0":
        write_table(root / DATA, pq.read_table(root / DATA).take([*kept, *range(6, 12)]))
        edit_table(root / EPISODES, {"length": [len(kept), 6]})
    else:
        write_table(v2_table(root, 0), pq.read_table(v2_table(root, 0)).take(kept))
        listing = root / "meta/episodes.jsonl"
        listing.write_text(listing.read_text().replace('"length": 6', f'"length": {len(kept)}', 1))
    assert frames_of(convert(root)) == [*kept, *range(6, 12)]
    with pytest.raises(InputError, match=f"timestamps of episode 0.*: embodia ingest {root} "):
        Dataset(root).check_rows()


@pytest.mark.parametrize(
    "timestamps", [np.zeros(6), np.arange(1, 7) / 10, np.arange(6) / 12, 1.7e9 + np.arange(6)]
)
def test_timestamps_that_no_video_has_never_reach_into_the_next_episode(tmp_path, convert, timestamps):
    root = write_set(tmp_path / "rec")
    edit_table(root / DATA, {"timestamp": np.tile(timestamps, 2)})
    result = convert(root)
    assert frames_of(result) == [*range(12)]
    assert "paired in their order" in notes(result)


def test_timestamps_that_count_from_one_frame_as_gr00ts_do(tmp_path, convert):
    root = write_set(tmp_path / "rec", [6], "v2.0")
    edit_table(v2_table(root, 0), {"timestamp": np.arange(1, 7) / 10})
    dataset = Dataset(root)
    assert frames_of(convert(root)) == dataset.rows["action"][:, 0].tolist() == shown(dataset) == [*range(6)]


def test_a_video_at_twice_the_rate(tmp_path, convert):
    root = write_set(tmp_path / "rec")
    doubled = [number for frame in range(12) for number in (frame, 99)]
    write_frames(root / f"videos/{FRONT}/chunk-000/file-000.mp4", doubled, fps=20)
    assert frames_of(convert(root)) == [*range(12)]
    with pytest.raises(InputError, match="runs at 20 Hz"):
        Dataset(root).check_rows()


def test_the_timestamps_can_be_the_cards_time(tmp_path, convert):
    result = convert(write_set(tmp_path / "rec"), overrides={"time": {"source": "timestamp", "unit": "s"}})
    assert shown(Dataset(result.out)) == [*range(12)]
    assert "extra.timestamp" not in pq.read_schema(result.out / DATA).names


@pytest.mark.parametrize("ends", [[0.0, 0.0], [0.3, 0.9], [9.0, 9.0]])
def test_a_wrong_end_costs_nothing(tmp_path, convert, ends):
    root = write_set(tmp_path / "rec")
    edit_table(root / EPISODES, {END: ends})
    assert frames_of(convert(root)) == shown(Dataset(root)) == [*range(12)]


@pytest.mark.parametrize("start", [0.0, 0.3])
def test_episodes_that_claim_the_same_seconds_are_set_aside(tmp_path, convert, start):
    root = write_set(tmp_path / "rec", [6, 6, 6])
    edit_table(root / EPISODES, {START: [0, start, 1.2], END: [0.6, start + 0.6, 1.8]})
    write_frames(root / f"videos/{FRONT}/chunk-000/file-001.mp4", range(6))
    result = convert(root)
    assert frames_of(result) == [*range(12, 18)]
    assert ["the same seconds" in reason for reason in reasons(result)] == [True, True]
    assert f"claim the same seconds of one video of {FRONT}: 0 and 1" in problems(root)
    assert f"no episode uses these videos: videos/{FRONT}/chunk-000/file-001.mp4" in problems(root)
    with pytest.raises(InputError, match="the same seconds"):
        Dataset(root)


def test_starts_that_count_on_from_another_file_give_no_episode_anothers_pictures(tmp_path, convert):
    root = write_set(tmp_path / "rec", [6, 6, 6])
    write_frames(root / f"videos/{FRONT}/chunk-000/file-000.mp4", range(6))
    write_frames(root / f"videos/{FRONT}/chunk-000/file-001.mp4", range(6, 18))
    edit_table(root / EPISODES, {f"videos/{FRONT}/file_index": [0, 1, 1]})
    assert frames_of(convert(root)) == [*range(6)]
    assert "ends too early: 1; 2." in problems(root)
    with pytest.raises(InputError, match="ends too early"):
        Dataset(root)


@pytest.mark.parametrize("deleted", [0, 1, 2])
def test_an_episode_that_was_deleted_from_the_tables_alone(tmp_path, convert, deleted):
    root = write_set(tmp_path / "rec", [6, 6, 6])
    for name in (DATA, EPISODES):
        write_table(root / name, pq.read_table(root / name, filters=[("episode_index", "!=", deleted)]))
    result = convert(root)
    assert (
        frames_of(result) == shown(Dataset(root)) == [frame for frame in range(18) if frame // 6 != deleted]
    )
    assert ("goes on after its last episode" in notes(result)) == (deleted == 2)


def test_an_episode_with_more_rows_than_its_part_of_the_video(tmp_path, convert):
    root = write_set(tmp_path / "rec")
    write_frames(root / f"videos/{FRONT}/chunk-000/file-000.mp4", [*range(5), *range(6, 12)])
    edit_table(root / EPISODES, {START: [0, 0.5], END: [0.5, 1.1]})
    assert frames_of(convert(root)) == [*range(6, 12)]
    with pytest.raises(InputError, match="longer than their part"):
        Dataset(root)


@pytest.mark.parametrize("cuts", [(3, 6, 9), (2, 7)])
@pytest.mark.parametrize("named", [0, 7])
def test_rows_are_found_in_any_file(tmp_path, convert, cuts, named):
    root = write_set(tmp_path / "rec", [3, 3, 3, 3])
    table = pq.read_table(root / DATA)
    for number, rows in enumerate(np.split(np.arange(12), cuts)):
        write_table(root / f"data/chunk-000/file-{number:03d}.parquet", table.take(rows))
    edit_table(root / EPISODES, {"data/file_index": [named] * 4})
    assert frames_of(convert(root)) == Dataset(root).rows["action"][:, 0].tolist() == [*range(12)]
    assert "in another file than the one named" in problems(root)


@pytest.mark.parametrize("row_group_size", [700, 10_000])
def test_a_remote_table_that_is_read_in_parts_gives_every_row(tmp_path, convert, row_group_size):
    root = write_set(tmp_path / "rec", [1024, 1, 2500, 600], cameras=())
    pq.write_table(pq.read_table(root / DATA), root / DATA, row_group_size=row_group_size)
    fsspec.filesystem("memory").put(str(root), f"/{tmp_path.name}", recursive=True)
    assert column(convert(f"memory://{tmp_path.name}").out, "action")[:, 0].tolist() == [*range(4125)]


def test_rows_that_are_stored_out_of_order(tmp_path, convert):
    root = write_set(tmp_path / "rec")
    write_table(root / DATA, pq.read_table(root / DATA).take(np.random.default_rng(0).permutation(12)))
    assert frames_of(convert(root)) == [*range(12)]


def test_episodes_that_are_listed_twice_or_not_at_all(tmp_path, convert):
    root = write_set(tmp_path / "rec", [4, 4, 4])
    edit_table(root / EPISODES, {"episode_index": [0, 0, 2]})
    assert frames_of(convert(root)) == [*range(8, 12)]
    assert "listed more than once: 0" in problems(root)
    assert "are not listed, so they are not read: 1" in problems(root)


def test_a_declared_picture_of_ten_gigapixels(tmp_path, convert):
    root = write_set(tmp_path / "rec")
    declare(root, FRONT, dtype="video", shape=[100_000, 100_000, 3])
    with pytest.raises(InputError, match="over the limit of 8192"):
        convert(root)


def test_a_declared_length_of_a_billion(tmp_path, convert):
    root = write_set(tmp_path / "rec")
    edit_table(root / EPISODES, {"length": [10**9, 6]})
    result = convert(root)
    assert frames_of(result) == [*range(6, 12)]
    assert reasons(result) == ["it has 6 rows, and the metadata says 1000000000."]
    with pytest.raises(InputError, match="6 rows, and the metadata says 1,000,000,000"):
        Dataset(root)


def test_a_task_that_changes_within_an_episode_is_kept(tmp_path, convert):
    root = write_set(tmp_path / "rec")
    edit_table(root / DATA, {"task_index": [0, 0, 1, 1, 0, 0] + [1] * 6})
    out = convert(root).out
    data = open_in_lerobot(out)
    assert [data[frame]["task"] for frame in (1, 2, 3, 4, 6)] == ["pick", "place", "place", "pick", "place"]
    assert [row["tasks"] for row in episodes(out)] == [["pick", "place"], ["place"]]


def test_our_own_edits_are_applied_and_change_only_their_episodes(tmp_path, convert):
    ours = convert(write_set(tmp_path / "rec", [4, 4, 4, 4]), "ours").out
    before = [repr(entry) for entry in open_source(Source(ours)).episodes()]
    edits = {
        0: Edit(held_out=True),
        1: Edit(dropped=True),
        2: Edit(trim=(1, 3)),
        3: Edit(task="x", success=True),
    }
    Edits(episodes=edits).write(ours)
    assert [repr(entry) in before for entry in open_source(Source(ours)).episodes()] == [True, False, False]
    result = convert(ours)
    assert frames_of(result) == [0, 1, 2, 3, 9, 10, 12, 13, 14, 15]
    labels = [(*row["tasks"], row["success"]) for row in episodes(result.out)]
    assert labels == [("pick", None), ("pick", None), ("x", True)]
    assert "extra.timestamp" not in pq.read_schema(result.out / DATA).names


@pytest.mark.slow
def test_what_lerobots_own_tools_leave_is_read_as_lerobot_reads_it(tmp_path, convert):
    from lerobot.datasets import dataset_tools

    made = open_in_lerobot(write_with_lerobot(tmp_path / "made", [5, 7, 4, 6]))
    deleted = dataset_tools.delete_episodes(made, [1], tmp_path / "deleted", "local/deleted")
    halves = dataset_tools.split_dataset(made, {"a": [0, 3], "b": [1, 2]}, tmp_path / "split")
    merged = dataset_tools.merge_datasets([halves["b"], deleted], "local/merged", tmp_path / "merged")
    for data in (deleted, halves["a"], merged):
        expected = numbers_shown(data, "top")
        ingested = Dataset(convert(data.root, f"{data.root.name}-out").out)
        for dataset in (ingested, Dataset(data.root)):
            assert shown(dataset, "top") == dataset.rows["action"][:, 0].tolist() == expected
            assert dataset.task_at(1) == data[int(dataset.first_rows[1])]["task"]
        assert not problems(data.root)
