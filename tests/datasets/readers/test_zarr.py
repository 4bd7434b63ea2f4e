"""Tests the replay buffers of UMI and Diffusion Policy, written as zarr 2 lays them out and by zarr 3."""

import json
import pickle
import shutil

import av
import fsspec
import imagecodecs
import numcodecs
import numpy as np
import pytest
import zarr
from pytest import approx

from embodia.errors import InputError
from tests.datasets.helpers import column, episodes, number_in, numbered, reasons, video_of, write_video

ENDS = np.array([5, 12])
ROWS = np.arange(12, dtype=np.float32)[:, None]
PICTURES = np.array([numbered(step) for step in range(12)])
BLOSC = numcodecs.Blosc("lz4")
# These are the keys that UMI's and Diffusion Policy's own codec classes write.
JPEG_XL = {"id": "imagecodecs_jpegxl", "level": 99, "lossless": False, "numthreads": 1} | dict.fromkeys(
    [
        "effort",
        "distance",
        "decodingspeed",
        "photometric",
        "planar",
        "usecontainer",
        "index",
        "keeporientation",
    ]
)
JPEG_2000 = {"id": "imagecodecs_jpeg2k", "level": 50, "verbose": 0} | dict.fromkeys(
    ["codecformat", "colorspace", "tile", "reversible", "bitspersample", "resolutions", "numthreads"]
)
ENCODERS = {
    "blosc": BLOSC.encode,
    "imagecodecs_jpegxl": lambda chunk: imagecodecs.jpegxl_encode(chunk[0], effort=1),
    "imagecodecs_jpeg2k": lambda chunk: imagecodecs.jpeg2k_encode(chunk[0]),
    "pickle": pickle.dumps,
}


def write_array(root, path, values, rows=4, codec=None, **changes):
    codec = codec or BLOSC.get_config()
    (root / path).mkdir(parents=True, exist_ok=True)
    chunks = (rows, *values.shape[1:])
    metadata = {"zarr_format": 2, "shape": values.shape, "chunks": chunks, "dtype": values.dtype.str}
    metadata |= {"compressor": codec, "filters": None, "fill_value": 0, "order": "C"}
    (root / path / ".zarray").write_text(json.dumps(metadata | changes))
    for index, start in enumerate(range(0, len(values), rows)):
        chunk = np.resize(values[start : start + rows], chunks)
        (root / path / f"{index}{'.0' * (values.ndim - 1)}").write_bytes(ENCODERS[codec["id"]](chunk))


def write_store(root, **arrays):
    write_array(root, "meta/episode_ends", ENDS)
    for name, values in arrays.items():
        write_array(root, f"data/{name}", values)
    for group in ("", "data", "meta"):
        (root / group / ".zgroup").write_text('{"zarr_format": 2}')
    return root


def write_umi(root, codec=JPEG_XL):
    write_array(root, "data/camera0_rgb", PICTURES, rows=1, codec=codec)
    return write_store(
        root,
        robot0_eef_pos=ROWS * [0.01, 0.02, 0.03],
        robot0_eef_rot_axis_angle=ROWS * [0, 0, 0.1],
        robot0_gripper_width=ROWS / 200,
    )


def shown(out, camera, episode):
    with av.open(str(video_of(out, camera, episode))) as container:
        return [number_in(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


@pytest.mark.parametrize("codec", [JPEG_XL, JPEG_2000], ids=["xl", "2000"])
@pytest.mark.parametrize("place", ["folder", "zip", "remote folder", "remote zip"])
def test_umi_takes_the_next_pose_as_its_action(tmp_path, convert, codec, place):
    source = write_umi(tmp_path / "cup.zarr", codec)
    if "zip" in place:
        source = shutil.make_archive(source, "zip", source)
    if "remote" in place:
        url = f"memory:/{source}"
        fsspec.filesystem("memory").put(str(source), url, recursive=True)
        source = url
    out = convert(source).out
    steps = np.array([0, 1, 2, 3, 5, 6, 7, 8, 9, 10])[:, None]
    per_step = [0.01, 0.02, 0.03, 0, 0, 0.1, 0.005]
    assert column(out, "observation.state") == approx(steps * per_step)
    assert column(out, "action") == approx((steps + 1) * per_step)
    assert shown(out, "camera0", 1) == [5, 6, 7, 8, 9, 10]
    assert json.loads((out / "meta/info.json").read_text())["fps"] == approx(59.94)


@pytest.mark.parametrize(("version", "scale", "shards"), [(2, 1, None), (3, 1 / 255, 6)])
def test_pusht_with_float_pictures_as_zarr_3_writes_it(tmp_path, convert, version, scale, shards):
    store = zarr.open_group(tmp_path / "pusht.zarr", mode="w", zarr_format=version)
    store.create_array("meta/episode_ends", data=ENDS)
    store.create_array("data/action", data=ROWS + np.array([100, 200]))
    store.create_array("data/state", data=ROWS + np.arange(5))
    store.create_array("data/n_contacts", data=np.zeros((12, 1)))
    pictures = (PICTURES * scale).astype(np.float32)
    store.create_array(
        "data/img", data=pictures, chunks=(3, 32, 48, 3), shards=shards and (shards, 32, 48, 3)
    )
    out = convert(tmp_path / "pusht.zarr").out
    assert [row["length"] for row in episodes(out)] == [5, 7]
    assert column(out, "action")[5].tolist() == [105, 205]
    assert column(out, "observation.state")[5].tolist() == [5, 6]
    assert column(out, "extra.n_contacts").tolist() == [0] * 12
    assert shown(out, "img", 1) == list(range(5, 12))


def test_a_real_robots_videos_are_sampled_at_the_times_of_its_rows(tmp_path, convert):
    poses = ROWS * np.full(6, 0.01)
    stamps = 1.7e9 + np.arange(12) / 10
    write_store(
        tmp_path / "real/replay_buffer.zarr", action=poses + 0.1, robot_eef_pose=poses, timestamp=stamps
    )
    for episode, frames in enumerate((16, 23)):
        pictures = [numbered(100 * episode + frame) for frame in range(frames)]
        write_video(tmp_path / f"real/videos/{episode}/0.mp4", pictures, fps=30)
    out = convert(tmp_path / "real").out
    assert column(out, "action") == approx(poses + 0.1, abs=1e-5)
    assert shown(out, "camera_0", 1) == list(range(100, 121, 3))


def test_a_missing_chunk_costs_its_episode_until_it_is_copied(tmp_path, convert):
    store = write_umi(tmp_path / "cup.zarr")
    (store / "data/camera0_rgb/7.0.0.0").rename(tmp_path / "chunk")
    [reason] = reasons(convert(store))
    assert "'camera0_rgb' is unusable: a chunk of it is missing" in reason
    (tmp_path / "chunk").rename(store / "data/camera0_rgb/7.0.0.0")
    assert convert(store).summary["episodes"] == 2


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_an_unknown_layout_gets_a_draft_that_names_what_is_not_read(tmp_path, convert):
    store = write_store(tmp_path / "a.zarr", action=ROWS, short=ROWS[:2], depth=np.zeros((12, 8, 8), "u2"))
    write_array(store, "data/objects", np.array([Touch(tmp_path / "ran")] * 12), codec={"id": "pickle"})
    write_array(store, "data/huge", PICTURES, shape=[12, 10**5, 10**5, 3])
    write_array(store, "data/chunky", ROWS, chunks=[10**10, 1])
    with pytest.raises(InputError, match="draft"):
        convert(store)
    draft = (tmp_path / "out.card.yaml").read_text()
    assert "action: 5 rows of 1" in draft
    assert "objects: unusable: its codec, pickle" in draft
    assert "short: unusable: it has 2 rows" in draft
    assert "depth: unusable: it holds depth maps" in draft
    assert "huge: unusable" in draft
    assert "chunky: unusable: each of its chunks takes" in draft
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("ends", "message"), [([10**9], "over the limit"), ([7, 5], "numbers go down")])
def test_impossible_episode_ends_are_refused(tmp_path, convert, ends, message):
    write_array(write_umi(tmp_path / "cup.zarr"), "meta/episode_ends", np.array(ends))
    with pytest.raises(InputError, match=message):
        convert(tmp_path / "cup.zarr")
