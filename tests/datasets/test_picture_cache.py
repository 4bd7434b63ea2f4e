import shutil

import numpy as np
import pytest

from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import DataSettings, split
from embodia.datasets.picture_cache import PictureCache
from embodia.datasets.video import decoding
from embodia.datasets.windows import WindowShape
from tests import robots

SHAPE = WindowShape(past=2, future=20, actions=1, padded=True)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "home"))
    return robots.make_dataset(tmp_path / "data", robots.LIBERO, episodes=2, frames=37, size=(32, 48))


def assert_cache_gives_the_videos_pictures(root):
    dataset = Dataset(root)
    cache = PictureCache(dataset, "front", (16, 24), lambda picture: picture[::2, ::2])
    windows = split(dataset, DataSettings(), SHAPE)[0]
    for number in np.random.default_rng(0).permutation(len(windows)).tolist():
        (window,) = windows.take([number])
        np.testing.assert_array_equal(cache.pictures(window), window.pictures("front")[:, ::2, ::2])
    return cache, windows


def test_each_frame_is_decoded_once(root, monkeypatch):
    cache, windows = assert_cache_gives_the_videos_pictures(root)
    shutil.rmtree(cache.folder)
    frames, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *a: frames.append(len(a[-1])) or decode(*a))
    for window in windows.spread(len(windows)) * 2:
        cache.pictures(window)
    assert sum(frames) == 2 * 37


@pytest.mark.parametrize("damage", [lambda old: old[:-100], lambda old: bytes(len(old)), lambda old: b""])
def test_a_damaged_file_is_decoded_again(root, damage):
    cache, _ = assert_cache_gives_the_videos_pictures(root)
    for file in cache.folder.rglob("*.rgb"):
        file.write_bytes(damage(file.read_bytes()))
    assert_cache_gives_the_videos_pictures(root)


def test_a_replaced_video_is_not_read_from_the_cache(root):
    assert_cache_gives_the_videos_pictures(root)
    front, wrist = (next(root.glob(f"videos/*{name}/*/*.mp4")) for name in ("front", "wrist"))
    shutil.copy(wrist, front)
    assert_cache_gives_the_videos_pictures(root)


def test_a_cache_that_cannot_be_written_only_costs_time(root):
    (root.parent / "home").write_text("a file where its folder should be")
    assert_cache_gives_the_videos_pictures(root)
