"""Episodes are deleted from a LeRobot source, which numbers the rest anew."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Edits
from embodia.datasets.meta_files import fingerprint
from tests.datasets.helpers import (
    contents,
    convert,
    episodes,
    number_in,
    numbered,
    open_in_lerobot,
    video_of,
    write_aloha,
)
from tests.stages.ingest_again import as_lerobot, edit, notes, resumed_after_each_kill, write_recordings


@pytest.fixture
def ingest(tmp_path):
    """Ingests a LeRobot source that holds the episodes with these seeds."""

    def run(seeds, change=lambda recordings: None, **options):
        change(recordings := write_recordings(tmp_path / "aloha", seeds))
        return convert(as_lerobot(recordings, tmp_path / "source"), tmp_path / "out", **options)

    return run


def seeds_kept(out):
    """Each remaining episode's seed by its number, as its first picture tells."""
    data, picture, seeds = Dataset(out), np.empty((1, 32, 48, 3), np.uint8), {}
    for number in data.kept.tolist():
        data.decode("cam_high", number, 0, picture)
        seeds[number] = number_in(picture[0]) // 16
    return seeds


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([0, 1, 2, 3], [0, 2, 3], {0: 0, 2: 2, 3: 3}),
        ([0, 1, 2], [1, 2, 5], {1: 1, 2: 2, 3: 5}),
        ([0, 1, 2], [0, 1, 5], {0: 0, 1: 1, 3: 5}),
        ([0, 1, 2], [5, 2, 0], {0: 0, 2: 2, 3: 5}),
        ([0, 1, 0, 2], [1, 0, 2], {1: 1, 2: 0, 3: 2}),
        ([0, 1, 0], [0, 1], {0: 0, 1: 1}),
    ],
)
def test_survivors_keep_their_numbers(tmp_path, ingest, before, after, expected):
    ingest(before)
    result = ingest(after)
    assert seeds_kept(result.out) == expected
    assert [episodes(result.out)[number]["length"] - 4 for number in expected] == [*expected.values()]
    assert "no longer has" in notes(result)
    assert result.summary["episodes"] == len(after)
    assert result.summary["frames"] == sum(4 + seed for seed in after)
    assert not any("duplicate" in episodes(result.out)[number]["findings"] for number in expected)
    again = convert(tmp_path / "source", result.out)
    assert again.reused and again.summary == result.summary


def test_edits_stay_and_a_drop_is_undone_by_the_user_or_by_the_source(tmp_path, ingest):
    out = ingest([0, 1, 2, 3]).out
    edit(out, 3, task="Pour")
    edit(out, 2, dropped=True)
    ingest([3])
    assert (seeds_kept(out), Dataset(out).task_at(3)) == ({3: 3}, "Pour")
    edit(out, 0, dropped=False)
    convert(tmp_path / "source", out)
    assert seeds_kept(out) == {0: 0, 3: 3}
    ingest([1, 2, 3])
    assert seeds_kept(out) == {0: 0, 1: 1, 3: 3}


def test_pictures_tell_apart_episodes_with_equal_numbers(ingest):
    def with_equal_numbers(seeds):
        def change(recordings):
            for index, seed in enumerate(seeds):
                pictures = np.array([numbered(16 * seed)] * 6)
                write_aloha(recordings / f"episode_{index}.hdf5", observations__images__cam_high=pictures)

        return ingest(seeds, change)

    with_equal_numbers([0, 1, 2])
    assert seeds_kept(with_equal_numbers([1, 2]).out) == {1: 1, 2: 2}


def test_a_shortened_episode_keeps_its_number_and_its_edits_are_questioned(ingest):
    def shorten(recordings):
        arrays = write_aloha(recordings / "episode_1.hdf5", 6, 2)
        arrays["observations/images/cam_high"] = np.array([numbered(32 + step) for step in range(6)])
        write_aloha(recordings / "episode_1.hdf5", **{name: values[:5] for name, values in arrays.items()})

    out = ingest([0, 1, 2]).out
    edit(out, 2, trim=(1, 4))
    assert "Episode 2 was edited when it had 6 frames, and its recording now has 5" in notes(
        ingest([0, 2], shorten)
    )
    assert (seeds_kept(out), Edits.read(out).of(2).trim) == ({0: 0, 2: 2}, (1, 4))


def test_the_last_episode_is_dropped_although_no_other_has_changed(tmp_path, ingest):
    before = fingerprint(out := ingest([0, 1, 2]).out)
    table = tmp_path / "source/meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(table)[:2], table)
    convert(tmp_path / "source", out)
    assert (seeds_kept(out), fingerprint(out)) == ({0: 0, 1: 1}, before)


def test_a_limit_is_filled_again(tmp_path, ingest):
    ingest([0, 1, 2, 3], limit=2)
    assert seeds_kept(ingest([0, 2, 3], limit=2).out) == {0: 0, 2: 2}
    assert convert(tmp_path / "source", tmp_path / "out", limit=2).reused


def test_episodes_beyond_a_lower_limit_are_not_taken_for_deleted(tmp_path, ingest):
    out = ingest([0, 1, 2]).out
    convert(as_lerobot(write_recordings(tmp_path / "aloha", [3]), tmp_path / "later"), out, append=True)
    assert convert(tmp_path / "source", out, limit=1).reused
    assert len(seeds_kept(out)) == 4


def test_an_episode_whose_file_is_lost_is_not_taken_for_deleted(tmp_path, ingest):
    out = ingest([0, 1, 2]).out
    video_of(tmp_path / "source", "cam_high", 1).unlink()
    assert len(convert(tmp_path / "source", out).summary["rejected"]) == 1
    assert seeds_kept(out) == {0: 0, 1: 1, 2: 2}


def test_renamed_files_are_no_new_episodes(tmp_path):
    source = write_recordings(tmp_path / "aloha")
    out = convert(source, tmp_path / "out").out
    (source / "episode_2.hdf5").replace(source / "episode_1.hdf5")
    convert(source, out)
    assert seeds_kept(out) == {0: 0, 2: 2}


@pytest.mark.slow
def test_a_kill_at_any_rename_is_resumed(tmp_path, ingest):
    before = shutil.copytree(ingest([0, 1, 2]).out, tmp_path / "before")
    clean = contents(ingest([1, 2, 5]).out)
    resumed = resumed_after_each_kill(tmp_path / "source", before)
    assert len(resumed) > 10 and all(one == clean for one in resumed)


@pytest.mark.slow
def test_with_lerobots_own_tool(tmp_path):
    from lerobot.datasets.dataset_tools import delete_episodes
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    features = {
        "action": {"dtype": "float32", "shape": (2,), "names": None},
        "observation.images.cam_high": {"dtype": "video", "shape": (32, 48, 3), "names": list("hwc")},
    }
    source = tmp_path / "source"
    data = LeRobotDataset.create("local/test", 10, features, root=source)
    for seed in range(4):
        for step in range(6):
            frame = {
                "action": np.float32([seed, step]),
                "observation.images.cam_high": numbered(16 * seed + step),
            }
            data.add_frame(frame | {"task": "Fold"})
        data.save_episode()
    data.finalize()
    out = convert(source, tmp_path / "out").out
    delete_episodes(open_in_lerobot(source.rename(tmp_path / "old")), [1], source)
    convert(source, out)
    assert seeds_kept(out) == {0: 0, 2: 2, 3: 3}
