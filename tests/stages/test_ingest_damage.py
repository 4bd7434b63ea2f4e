"""Repeating `ingest` mends the data set's own files."""

import os
import shutil

import numpy as np
import pytest

from embodia.datasets.convert import staging
from embodia.errors import InputError
from embodia.stages.ingest import checksums
from tests.datasets.helpers import contents, convert, video_of, write_aloha, write_video
from tests.stages.ingest_again import as_first_release, edit, notes, write_recordings

FILES = [
    "videos/observation.images.cam_high/chunk-000/file-001.mp4",
    "data/chunk-000/file-000.parquet",
    "meta/episodes/chunk-000/file-000.parquet",
    "meta/tasks.parquet",
    "meta/stats.json",
    "meta/embodia.json",
    "meta/info.json",
]


def overwrite(path, filler):
    """Keeps the size and the time, so that only the bytes tell."""
    status, data = path.stat(), bytearray(path.read_bytes())
    start = len(data) // 3
    data[start : start + len(filler)] = filler
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": lambda path: overwrite(path, bytes(64)),
}


@pytest.fixture
def source(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(5, 32, 48, 3), dtype=np.uint8)
    write_recordings(tmp_path / "aloha", [0, 1])
    write_aloha(tmp_path / "aloha/episode_1.hdf5", 5, 1, observations__images__cam_high=noise)
    return tmp_path / "aloha"


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_each_file_gets_its_bytes_back(tmp_path, source, damage, first_release):
    out = convert(source, tmp_path / "out", task="Fold").out
    sound = contents(out)
    for name in FILES:
        if first_release:
            as_first_release(out)
        DAMAGE[damage](out / name)
        result = convert(source, out, task="Fold")
        assert contents(out) == sound, name
        assert not result.reused and "outside" not in notes(result)
    assert convert(source, out, task="Fold").reused


@pytest.mark.parametrize("name", FILES[:2])
def test_a_few_wrong_bytes_are_damage_too(tmp_path, source, name):
    out = convert(source, tmp_path / "out").out
    sound = contents(out)
    data = bytearray(sound[name])
    data[200 if name.startswith("data") else len(data) // 2] ^= 1
    (out / name).write_bytes(data)
    assert name in notes(convert(source, out))
    assert contents(out) == sound


def test_a_sound_data_set_is_not_read_again_and_a_copy_only_once(tmp_path, source, monkeypatch):
    out = shutil.copytree(convert(source, tmp_path / "first").out, tmp_path / "out")
    monkeypatch.setattr(staging, "read_summary", lambda _: pytest.fail("the tables were built again"))
    assert convert(source, out).reused
    monkeypatch.setattr(checksums.hashlib, "file_digest", lambda *_: pytest.fail("a file was read"))
    assert convert(source, out).reused


def test_a_video_is_made_from_its_own_source_or_else_named(tmp_path, source):
    out = convert(source, tmp_path / "out").out
    later = write_recordings(tmp_path / "later", [3])
    sound = contents(convert(later, out, append=True).out)
    video_of(out, "cam_high", 2).unlink()
    convert(source, out)
    assert contents(out) == sound

    video_of(out, "cam_high", 2).write_bytes(b"damaged")
    shutil.rmtree(later)
    with pytest.raises(InputError, match=r"file-002\.mp4 .*later does not exist.* --episodes 2 --drop"):
        convert(source, out)
    edit(out, 2, dropped=True)
    assert convert(source, out).reused


def test_a_video_that_was_replaced_by_a_sound_one_is_kept(tmp_path, source):
    out = convert(source, tmp_path / "out").out
    write_video(video_of(out, "cam_high", 1), [np.zeros((32, 48, 3), np.uint8)] * 5, fps=50)
    blurred = contents(out)
    assert "replaced outside" in notes(convert(source, out))
    assert contents(out) == blurred


def test_a_data_set_without_its_staged_episodes_is_still_found_done(tmp_path, source):
    out = convert(source, tmp_path / "out").out
    as_first_release(out)
    shutil.rmtree(out / ".embodia/episodes")
    assert convert(source, out).reused


@pytest.mark.slow
def test_a_data_set_in_s3_is_mended_and_described(source, s3_path):
    out = s3_path / "out"
    sound = contents(convert(source, out).out)
    for name in FILES[:2]:
        (out / name).write_bytes(sound[name][:500] + bytes(64) + sound[name][564:])
    assert not convert(source, out).reused and contents(out) == sound
    convert(source, out, overrides={"cameras.cam_high.name": "top"})
    assert video_of(out, "top", 1).read_bytes() == sound[FILES[0]] and not (out / FILES[0]).exists()
    assert convert(source, out).reused
