"""A bag with any bytes changed gives an episode or a message, and never another error."""

import tempfile
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embodia.datasets.convert import mapping
from embodia.datasets.convert.sources import open_source
from embodia.datasets.episode import BadEpisode
from embodia.datasets.video.sampling import PictureSample
from embodia.errors import InputError
from embodia.platform.storage import Source
from tests.datasets.helpers import RED
from tests.datasets.readers.bags import Bag, card, video_packets

CAMERAS = "{name: a, source: /front}, {name: b, source: /raw}, {name: c, source: /video}"
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=40)
# Each change puts bytes at a place. Counts and lengths are most often wrong as 0, -1 or something huge.
BYTES = st.binary(min_size=1, max_size=4) | st.sampled_from([bytes(4), b"\xff" * 4, b"\xff\xff\xff\x7f"])
PLACES = st.randoms(use_true_random=True).map(lambda seeded: seeded.randrange(10**6))  # evenly spread
CHANGES = st.lists(st.tuples(PLACES, BYTES), min_size=1, max_size=3)


@cache
def sound_bag(ros1):
    bag = Bag(ros1).with_joints(range(3)).with_camera(range(3))
    bag.add("/plan", 0, bag.plan(0, {0: [0, 0], 1: [1, 1]})).add("/plan", 0.1, bag.plan(None, {1: [2, 2]}))
    for n, data in video_packets("libx264")[:3]:
        bag.add("/raw", n / 10, bag.image(n / 10, RED[:2, :2, 0], "bayer_rggb8", size=(2, 2)))
        bag.add("/video", n / 10, bag.compressed(n / 10, data, "h264"))
    return bag


def changed(data, changes):
    data = bytearray(data)
    for place, new in changes:
        data[place % len(data) : place % len(data) + len(new)] = new
    return bytes(data)


def assert_data_or_message(path, folder):
    try:
        recordings = open_source(Source(path), card(folder, CAMERAS, "source: /plan.points.positions"))
        [entry] = recordings.episodes()
        with recordings.open(entry) as recording:
            episode = mapping.to_episode(recording, recordings.card)
            for name, footage in episode.cameras.items():
                PictureSample(name, len(episode), 10).take(footage)
    except (BadEpisode, InputError) as error:
        assert str(error).endswith((".", "?"))  # a whole sentence
        return str(error)
    assert episode.columns["action"].shape == (len(episode), 2)
    return None


@pytest.mark.parametrize("ros1", [False, True])
def test_the_sound_bag_gives_data(tmp_path, ros1):
    assert (
        assert_data_or_message(sound_bag(ros1).write(tmp_path / ("a.bag" if ros1 else "a")), tmp_path) is None
    )


@pytest.mark.parametrize("ros1", [False, True])
@SEEDED
@given(target=st.integers(0, 13), changes=CHANGES)
def test_a_changed_message(ros1, target, changes):
    with tempfile.TemporaryDirectory() as scratch:
        path = sound_bag(ros1).write(
            Path(scratch, "a.bag" if ros1 else "a"),
            change=lambda number, data: changed(data, changes) if number == target else data,
        )
        message = assert_data_or_message(path, Path(scratch))
    # The file around the message is sound, so a parser's own error would be a gap in our checks.
    assert not any(
        error in (message or "") for error in ("TypeError", "AttributeError", "IndexError", "KeyError")
    )


@pytest.mark.parametrize(
    ("file", "storage"),
    [("a.bag", None), ("a/a.mcap", "MCAP"), ("a/a.db3", "SQLITE3"), ("a/metadata.yaml", "MCAP")],
)
@settings(SEEDED, max_examples=20)
@given(changes=CHANGES)
def test_a_changed_file(file, storage, changes):
    with tempfile.TemporaryDirectory() as scratch:
        path = sound_bag(storage is None).write(Path(scratch, file.split("/")[0]), storage=storage)
        Path(scratch, file).write_bytes(changed(Path(scratch, file).read_bytes(), changes))
        assert_data_or_message(path, Path(scratch))
