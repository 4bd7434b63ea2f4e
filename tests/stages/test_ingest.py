import ctypes
import errno
import faulthandler
import os
import pickle
import random
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from embodia.errors import InputError
from embodia.stages.ingest import Ingest
from tests.datasets.helpers import (
    column,
    contents,
    convert,
    episodes,
    numbers_shown,
    open_in_lerobot,
    reasons,
    write_aloha,
)


@pytest.fixture
def source(tmp_path):
    for number in range(3):
        write_aloha(tmp_path / f"aloha/episode_{number}.hdf5", steps=4 + number, seed=number)
    return tmp_path / "aloha"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def lengths(out):
    return [row["length"] for row in episodes(out)]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"action": np.full((6, 14), np.nan)}, "'action' is NaN"),
        ({"observations__qpos": None}, "no stream 'observations/qpos'"),
        ({"observations__images__cam_high": None}, "no stream 'observations/images/cam_high'"),
        ({"action": np.zeros((5, 14))}, "disagree in length"),
        ({"action": np.zeros((0, 14))}, "'action' is empty"),
        (
            {"observations__images__cam_high": np.zeros((6, 16, 16, 3), np.uint8)},
            "16x16 pictures from cam_high, and the others 48x32",
        ),
        ({"action": np.zeros((6, 16))}, "16 values a row in 'action', and the others 14"),
        ({"action": None}, "no stream 'action'"),
        (None, "truncated"),
    ],
)
def test_a_bad_first_episode_is_set_aside_and_the_rest_go_on(source, out, changes, reason):
    bad = source / "episode_0.hdf5"
    write_aloha(bad, **changes or {})
    if changes is None:
        bad.write_bytes(bad.read_bytes()[:3000])
    before = contents(source)
    with pytest.raises(InputError, match=f"episode_0.hdf5: .*{reason}.*--strict"):
        convert(source, out, strict=True)
    assert not (out / "meta/info.json").exists()
    [rejection] = convert(source, out).summary["rejected"]
    assert rejection["source"] == str(bad) and reason in rejection["reason"]
    assert numbers_shown(open_in_lerobot(out), "cam_high") == [*range(5), *range(6)]
    assert convert(source, out).reused and contents(source) == before
    with pytest.raises(InputError, match="--strict"):
        convert(source, out, strict=True)


def test_a_source_with_no_usable_episode_leaves_the_folder_free(tmp_path, source, out):
    write_aloha(tmp_path / "bad/episode_0.hdf5", action=np.full((6, 14), np.inf))
    with pytest.raises(InputError, match=r"No episode can be used.*episode_0\.hdf5"):
        convert(tmp_path / "bad", out)
    assert convert(source, out, fps=10).summary["episodes"] == 3


def test_new_recordings_are_appended_and_old_videos_stay(tmp_path, source, out):
    assert convert(source, out, limit=2).summary["frames"] == 9
    video = next(out.rglob("file-000.mp4"))
    written = video.stat().st_mtime_ns
    write_aloha(source / "episode_3.hdf5", steps=7, seed=3)
    assert not convert(source, out).reused
    assert contents(out) == contents(convert(source, tmp_path / "clean").out)
    assert video.stat().st_mtime_ns == written


def test_an_episode_keeps_its_number_whatever_happens_to_the_source(source, out):
    convert(source, out)
    (source / "episode_0.hdf5").unlink()
    write_aloha(source / "episode_1.hdf5", steps=9)
    (source / "episode_2.hdf5").write_bytes(b"overwritten")
    write_aloha(source / "a_first_by_name.hdf5", steps=2)
    assert len(reasons(convert(source, out))) == 1
    assert lengths(out) == [4, 9, 6, 2]
    assert numbers_shown(open_in_lerobot(out), "cam_high") == [
        n for length in (4, 9, 6, 2) for n in range(length)
    ]


def test_a_mended_episode_is_taken_on_the_next_run(source, out):
    write_aloha(source / "episode_1.hdf5", action=np.zeros((1, 14)))
    assert len(reasons(convert(source, out))) == 1
    write_aloha(source / "episode_1.hdf5", steps=9)
    assert reasons(convert(source, out)) == [] and lengths(out) == [4, 6, 9]


def test_another_source_needs_append(tmp_path, source, out):
    convert(source, out, task="Fold")
    write_aloha(tmp_path / "later/episode_0.hdf5", steps=9)
    with pytest.raises(InputError, match="--append"):
        convert(tmp_path / "later", out)
    convert(tmp_path / "later", out, task="Pour", append=True)
    assert [row["tasks"] for row in episodes(out)] == [["Fold"]] * 3 + [["Pour"]]


@pytest.mark.parametrize(
    "change", [{"fps": 10}, {"task": "Pour"}, {"limit": 1}, {"overrides": {"pictures.flip": "both"}}]
)
def test_other_work_is_never_overwritten(source, out, change):
    before = contents(convert(source, out, task="Fold").out)
    with pytest.raises(InputError, match="another folder"):
        convert(source, out, **{"task": "Fold"} | change)
    assert contents(out) == before


def test_wrong_paths_and_cards(tmp_path, source, out):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    for arguments, options, message in [
        ((tmp_path / "nowhere", out), {}, "does not exist"),
        ((tmp_path / "empty", out), {}, "no recordings in a known format"),
        ((source, source / "out"), {}, "never written"),
        ((source, tmp_path / "file/out"), {}, "cannot be written"),
        ((source, out), {"card": "bridge"}, "in the format aloha, and the card is for rlds"),
        ((source, out), {"card": "brige"}, "Did you mean 'bridge'"),
    ]:
        with pytest.raises(InputError, match=message):
            convert(*arguments, **options)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("appending", [False, True])
def test_a_stop_at_any_rename_is_resumed(tmp_path, source, monkeypatch, appending):
    """Every file takes its place by a rename, so these are all the states that a kill can leave."""
    clean, rename = contents(convert(source, tmp_path / "clean").out), Path.replace
    for stop in range(1000):
        out, renames = tmp_path / str(stop), iter(range(stop))
        before = contents(convert(source, out, limit=1).out) if appending else None

        def failing(path, target, renames=renames, stop=stop):
            if next(renames, None) is None:
                raise Killed if stop % 2 else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", failing)
            try:
                convert(source, out)
                break
            except (Killed, InputError):
                assert not (out / "meta/info.json").exists() or contents(out) == before
        assert contents(convert(source, out).out) == clean
    assert stop > 10


def test_a_disk_that_fills_inside_a_video_is_no_fault_of_the_episode(tmp_path, source, out):
    noise = np.random.default_rng(0).integers(256, size=(40, 32, 48, 3), dtype=np.uint8)
    write_aloha(source / "episode_1.hdf5", steps=40, observations__images__cam_high=noise)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, usual[1]))
    try:
        with pytest.raises(InputError, match="Free some space"):
            convert(source, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    with pytest.raises(InputError, match="unfinished data set"):
        convert(out, tmp_path / "again")
    assert contents(convert(source, out).out) == contents(convert(source, tmp_path / "clean").out)


def test_the_order_is_the_sources_however_workers_finish(tmp_path, monkeypatch):
    from embodia.stages.ingest import converting

    for number in range(12):
        write_aloha(tmp_path / f"aloha/episode_{number}.hdf5", steps=1, action=np.full((1, 14), number))
    stage_all = converting._stage_all

    def shuffled(converter, tasks, *rest):
        return stage_all(pickle.loads(pickle.dumps(converter)), random.Random(0).sample(tasks, 12), *rest)

    monkeypatch.setattr(converting, "_stage_all", shuffled)
    assert column(convert(tmp_path / "aloha", tmp_path / "out").out, "action")[:, 0].tolist() == [*range(12)]


@pytest.mark.parametrize("unseen", ["aloha", "out/.embodia/ledger.json"])
def test_a_worker_that_does_not_see_a_folder_sets_nothing_aside(tmp_path, source, out, monkeypatch, unseen):
    from embodia.stages.ingest import converting

    def elsewhere(converter, tasks, workers):
        (tmp_path / unseen).rename(tmp_path / "away")
        try:
            yield from map(converter, tasks)
        finally:
            (tmp_path / "away").rename(tmp_path / unseen)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="all nodes share"):
        patch.setattr(converting, "spread", elsewhere)
        convert(source, out)
    assert convert(source, out).summary["episodes"] == 3


def test_ingest_imports_neither_torch_nor_lerobot():
    code = """
import sys, embodia.tools.inspect.recordings
from embodia.platform import plugins
[plugins.load("readers", name) for name in plugins.available("readers")]
print(sorted({"torch", "lerobot"} & sys.modules.keys()))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_crash_in_an_ingest_too_small_for_ray_costs_one_episode(source, out, monkeypatch):
    from embodia.datasets.convert import staging

    stage = staging.stage

    def crashing(episode, name, *more):
        if name.endswith("episode_1.hdf5"):
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        stage(episode, name, *more)

    with monkeypatch.context() as patch:
        patch.setattr(staging, "stage", crashing)
        summary = Ingest(source).run(out).summary
    assert (summary["episodes"], ["crashed" in one["reason"] for one in summary["rejected"]]) == (2, [True])
    assert Ingest(source).run(out).summary["episodes"] == 3
