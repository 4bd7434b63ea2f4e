"""With --limit, only the start of a remote tree is listed, and it gives the episodes that the whole does."""

import random
import shutil
from itertools import islice

import fsspec
import h5py
import pytest

from embodia.datasets.convert.sources import open_source
from embodia.platform.storage import Source
from tests.datasets.helpers import RED, write_aloha, write_video
from tests.lerobot_v3 import write_v3


def first_entries(url, limit, listed_to=None):
    recordings = open_source(Source(url), limit=listed_to)
    return recordings.format, list(islice(recordings.episodes(), limit))


def write_aloha_days(root):
    write_aloha(root / "day_0/episode_0.hdf5")
    shutil.copy(root / "day_0/episode_0.hdf5", root / "last.hdf5")
    (root / "annotations.csv").write_text("file,note\n")
    return root / "day_0"


def write_raw_droid(root):
    episode = root / "LAB/success/2024-01-01/take_0"
    write_video(episode / "recordings/MP4/1.mp4", [RED] * 2)
    (episode / "metadata_a.json").write_text("{}")
    with h5py.File(episode / "trajectory.h5", "w") as file:
        file["action/joint_position"] = file["observation/joints"] = [[0.0] * 7] * 2
    return episode


def write_tables(root):
    write_video(root / "take_0/videos/front.mp4", [RED] * 2)
    (root / "take_0/joints.csv").write_text("a\n1\n2\n")
    return root / "take_0"


@pytest.mark.parametrize(
    ("write_first", "most_listed"), [(write_aloha_days, 4), (write_raw_droid, 13), (write_tables, 7)]
)
def test_a_deep_tree_is_listed_as_far_as_needed(server, write_first, most_listed):
    first = write_first(server.root)
    for number in range(1, 20):
        shutil.copytree(first, first.with_name(first.name.replace("_0", f"_{number}")))
    limited = first_entries(server.url, 2, listed_to=2)
    assert len(server.listed) <= most_listed
    assert limited == first_entries(server.root, 2)


def test_lerobot_sets_are_found_without_listing_their_videos(server):
    write_v3(server.root / "failure", episodes=2, frames=2)
    shutil.copytree(server.root / "failure", server.root / "success")
    limited = first_entries(server.url, 4, listed_to=4)
    assert not [folder for folder in server.listed if "videos" in folder]
    assert limited == first_entries(server.root, 4)
    assert {entry.file.split("/")[0] for entry in limited[1]} == {"failure", "success"}


def test_every_way_to_list_gives_the_order_of_a_disk(tmp_path):
    choice = random.Random(0).choice
    for _ in range(150):
        folders = [choice(["a", "a1", "a2", "a10", "a-b", "B", "meta"]) for _ in range(choice([0, 1, 2, 3]))]
        file = tmp_path.joinpath(*folders, choice(["a.x", "a1.x", "a10.x", "2.x", "z.x", ".hidden"]))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    expected = Source(tmp_path).names
    remote = Source(f"memory://{tmp_path.name}")
    assert list(remote.under("")) == expected
    assert list(remote.under("a1/")) == [name for name in expected if name.startswith("a1/")]
    assert remote.folders("a") == Source(tmp_path).folders("a") != []
    *parts, whole = remote.in_steps()
    assert whole.names == remote.names == expected
    assert parts
    for part in parts:
        inside = [name for name in expected if name.startswith(part.first_unlisted)]
        before = expected[: expected.index(inside[0])] if inside else []
        assert part.names[: len(before)] == before
