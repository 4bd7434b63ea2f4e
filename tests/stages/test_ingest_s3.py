import itertools
import os
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest

from embodia.datasets.dataset import Dataset
from embodia.datasets.subtasks import Subtask
from embodia.errors import InputError
from embodia.platform import cluster
from embodia.platform.cluster import stream
from embodia.platform.storage import blocks, files, locks
from embodia.stages.ingest import Ingest, converting
from embodia.tools.inspect.recordings import inspect
from tests import robots
from tests.datasets.helpers import contents, convert, number_in, write_aloha

pytestmark = pytest.mark.slow


def put(folder, target):
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        files.upload(file, target / str(file.relative_to(folder)))
    return target


@pytest.fixture
def source(tmp_path, s3_path):
    for number in range(3):
        write_aloha(tmp_path / f"aloha/episode_{number}.hdf5", steps=4 + number, seed=number)
    (tmp_path / "aloha/episode_3.hdf5").write_bytes(b"damaged")
    return str(put(tmp_path / "aloha", s3_path / "aloha"))


def test_from_s3_to_s3_is_as_to_a_disk(source, s3_path, tmp_path):
    out = s3_path / "out"
    assert convert(source, str(out), limit=2).summary["episodes"] == 2
    assert len(convert(source, str(out)).summary["rejected"]) == 1
    assert contents(out) == contents(convert(source, tmp_path / "out").out)
    assert convert(source, str(out)).reused
    with pytest.raises(InputError, match="other work"):
        convert(source, str(out), fps=7)
    with pytest.raises(InputError, match="never written"):
        convert(source, f"{source}/out")

    data, pictures = Dataset(str(out)), np.empty((3, 32, 48, 3), np.uint8)
    data.decode("cam_high", 2, 3, pictures)
    assert list(map(number_in, pictures)) == [3, 4, 5]
    assert data.fingerprint == Dataset(tmp_path / "out").fingerprint
    summary = inspect(str(out), out=str(s3_path / "page.html"))
    assert (summary["frames"], summary["problems"]) == (15, [])
    assert b"data:image/jpeg" in (s3_path / "page.html").read_bytes()
    (out / "meta/info.json").unlink()
    with pytest.raises(InputError, match="unfinished"):
        inspect(str(out))


def test_an_outage_at_any_write_is_resumed(source, s3_path, tmp_path, monkeypatch):
    clean, store = contents(convert(source, tmp_path / "clean", limit=2).out), type(s3_path.fs)
    call = store._call_s3
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0)  # the outage leaves the lease behind
    for stop in itertools.count(0, 2):
        out, writes = s3_path / str(stop), itertools.count()

        async def failing(self, method, *arguments, writes=writes, stop=stop, **options):
            if method in ("put_object", "copy_object", "delete_object") and next(writes) >= stop:
                raise ConnectionError(5, "the server is down")
            return await call(self, method, *arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(store, "_call_s3", failing)
            try:
                convert(source, out, limit=2)
                break
            except InputError as error:
                assert "the server is down" in str(error) and not (out / "meta/info.json").exists()
        assert contents(convert(source, out, limit=2).out) == clean
    assert stop > 15


def test_subtasks_are_read_from_a_bucket(s3_path, tmp_path):
    steps = (Subtask(start=0, text="Reach", by="person"), Subtask(start=3, text="Lift", by="model"))
    episode = robots.episode(robots.LIBERO, 6, (32, 48), "Tidy up", np.random.default_rng(0))
    there = put(robots.write(tmp_path / "data", robots.LIBERO, [replace(episode, subtasks=steps)]), s3_path)
    assert Dataset(there).subtasks(0) == Dataset(convert(there, tmp_path / "out").out).subtasks(0) == steps


def test_a_window_downloads_only_its_part_of_a_video(s3_path, tmp_path, monkeypatch):
    here = robots.make_dataset(tmp_path / "data", robots.LIBERO, 1, 1000, (96, 96))
    there, asked = Dataset(put(here, s3_path)), []
    monkeypatch.setattr(blocks, "BLOCK", 32 << 10)
    monkeypatch.setattr(blocks, "BLOCKS_KEPT", 4)
    monkeypatch.setattr(blocks, "read_range", lambda *a: asked.append(a[2] - a[1]) or files.read_range(*a))
    pictures = np.empty((2, 5, 96, 96, 3), np.uint8)
    for data, out in zip((Dataset(here), there), pictures, strict=True):
        data.decode("front", 0, 203, out)
    np.testing.assert_array_equal(*pictures)
    assert 0 < sum(asked) < next(here.glob("videos/*front/*/*")).stat().st_size / 2
    assert len(blocks._kept) <= 4
    shutil.rmtree(here)
    files.remove(s3_path / "videos")
    with pytest.raises(InputError, match=r"file-000\.mp4"):
        there.decode("front", 0, 0, pictures[0])


def test_on_ray_a_file_that_crashes_its_reader_is_set_aside(source, s3_path, monkeypatch):
    class Crashing(converting.Converter):
        def __call__(self, task):
            if task.name.endswith("episode_1.hdf5"):
                os.kill(os.getpid(), signal.SIGKILL)  # as a segfault does, without its core dump
            return super().__call__(task)

    def refuse(item):
        raise InputError(f"no {item}")

    monkeypatch.setattr(converting, "Converter", Crashing)
    cluster.disconnect()  # its workers would lack the store's variables
    try:
        summary = Ingest(source, workers=2).run(str(s3_path / "out")).summary
        with pytest.raises(InputError, match=r"^no 7$"):
            list(stream.map_stream(refuse, [7], crashed=str))
    finally:
        cluster.disconnect()
    assert summary["frames"] == 4 + 6
    assert ["crashed" in rejection["reason"] for rejection in summary["rejected"]] == [True, False]
    monkeypatch.undo()
    assert convert(source, s3_path / "out").summary["frames"] == 4 + 6 + 5
