import re

import numpy as np
import pytest
from mcap.writer import Writer
from pytest import approx

from embodia.errors import InputError
from tests.datasets.helpers import column, episodes, number_in, reasons
from tests.datasets.readers.bags import Bag, card, shown


def bag(frames=range(20)):
    return Bag(ros1=True).with_joints(frames).with_camera(frames)


def assert_whole(out):
    assert column(out, "action") == approx(np.outer(np.arange(20) / 10, [1, -1]))
    assert list(map(number_in, shown(out))) == [*range(20)]


def lengths(result):
    return [row["length"] for row in episodes(result.out)]


@pytest.mark.parametrize("compression", [None, "BZ2", "LZ4"])
def test_a_single_bag_is_an_episode(tmp_path, convert, compression):
    assert_whole(convert(bag().write(tmp_path / "pick.bag", compression), card=card(tmp_path)).out)


def test_ros1_messages_are_read_from_mcap(tmp_path, convert):
    made, channels = bag(), {}
    with (tmp_path / "pick.mcap").open("wb") as file:
        writer = Writer(file)
        writer.start("ros1")
        for time, topic, kind, data in made.records():
            if topic not in channels:
                text, _ = made.store.generate_msgdef(kind)
                schema = writer.register_schema(kind.replace("/msg", ""), "ros1msg", text.encode())
                channels[topic] = writer.register_channel(topic, "ros1", schema)
            writer.add_message(channels[topic], time, data, time)
        writer.finish()
    assert_whole(convert(tmp_path / "pick.mcap", card=card(tmp_path)).out)


@pytest.mark.parametrize("names", [("a_0", "a_1"), ("a_2024-01-01-10-00-00_0", "a_2024-01-01-10-00-01_1")])
def test_the_files_of_a_split_bag_are_one_episode(tmp_path, convert, names):
    bag(range(10)).write(tmp_path / f"bags/{names[0]}.bag")
    bag(range(10, 20)).write(tmp_path / f"bags/{names[1]}.bag")
    result = convert(tmp_path / "bags", card=card(tmp_path))
    assert lengths(result) == [20]
    assert_whole(result.out)


def test_numbered_episodes_stay_apart_and_copies_count_once(tmp_path, convert):
    bag(range(5)).write(tmp_path / "bags/episode_0.bag")
    bag(range(5)).write(tmp_path / "bags/episode_0.orig.bag")
    bag(range(20, 26)).write(tmp_path / "bags/episode_1.bag")
    bag(range(20, 27)).write(tmp_path / "bags/episode_2.bag")
    bag(range(4)).write(tmp_path / "bags/old.bag")
    Bag().with_joints(range(4)).with_camera(range(4)).write(tmp_path / "bags/old")
    assert lengths(convert(tmp_path / "bags", card=card(tmp_path))) == [4, 5, 6, 7]


def test_a_bag_that_was_never_closed_or_was_cut_is_named(tmp_path, convert):
    whole = bag().write(tmp_path / "bags/a_0.bag").read_bytes()
    unindexed = re.sub(rb"index_pos=.{8}", b"index_pos=" + bytes(8), whole, count=1, flags=re.DOTALL)
    (tmp_path / "bags/a_1.bag.active").write_bytes(unindexed)
    (tmp_path / "bags/a_2.bag").write_bytes(whole[:9000])
    active, cut = reasons(convert(tmp_path / "bags", card=card(tmp_path)))
    assert "a_1.bag.active is a ROS 1 bag without an index" in active and "`rosbag reindex`" in active
    assert "truncated" in cut


def test_huge_metadata_is_refused_unread(tmp_path, convert):
    path = Bag().with_joints().write(tmp_path / "bag")
    (path / "metadata.yaml").write_text("- 1\n" * 5_000_000)
    with pytest.raises(InputError, match="20 MB, over the limit"):
        convert(path, card=card(tmp_path))
