"""Finds the samples, makes small recordings, and reads data sets back through LeRobot."""

import contextlib
import io
import json
from pathlib import Path
from unittest import mock

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from embodia.platform import tracking
from embodia.platform.cluster import forking, stream
from embodia.stages.ingest import Ingest

SAMPLES = Path(__file__).parents[2].parent / "shared/samples"
RED = np.full((32, 48, 3), (220, 30, 30), np.uint8)


def sample(name):
    if not (SAMPLES / name).exists():
        pytest.skip(f"the sample {name} is not in {SAMPLES}")
    return SAMPLES / name


def convert(source, out, **options):
    """`ingest` in this process, without the seconds that Ray and MLflow take to start."""
    with (
        mock.patch.object(stream, "map_stream", lambda function, items, *_, **__: map(function, items)),
        mock.patch.object(forking, "map_forked", lambda function, items, **_: map(function, items)),
        mock.patch.object(tracking, "run", lambda *_: contextlib.nullcontext(mock.Mock())),
    ):
        return Ingest(source, **options).run(out)


def reasons(result):
    return [rejection["reason"] for rejection in result.summary["rejected"]]


def open_in_lerobot(root):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset("local/test", root=root)


def column(root, key):
    return np.array(pq.read_table(Path(root) / "data")[key].to_pylist())


def episodes(root):
    return pq.read_table(Path(root) / "meta/episodes").to_pylist()


def contents(root):
    """Every byte of a data set."""
    files = (
        path for path in sorted(root.glob("**/*"), key=str) if path.is_file() and ".embodia" not in path.parts
    )
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


def numbered(step, height=32, width=48):
    """A picture that shows its number as eight bars, which survive any codec."""
    bits = (step >> np.arange(8)) & 1
    row = np.where(bits[np.arange(width) * 8 // width], 230, 40).astype(np.uint8)
    return np.broadcast_to(row[None, :, None], (height, width, 3)).copy()


def pixels(tensor):
    return (tensor.permute(1, 2, 0).numpy() * 255).round()


def number_in(picture):
    bars = picture.mean(axis=(0, 2))[((np.arange(8) + 0.5) * picture.shape[1] / 8).astype(int)]
    return int((bars > 128) @ (1 << np.arange(8)))


def numbers_shown(data, camera, frames=None):
    """As LeRobot decodes them."""
    frames = range(len(data)) if frames is None else frames
    return [number_in(pixels(data[frame][f"observation.images.{camera}"])) for frame in frames]


def jpeg(picture):
    Image.fromarray(picture).save(data := io.BytesIO(), "JPEG", quality=95)
    return data.getvalue()


def write_video(path, pictures, fps=10, codec="libx264", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=fps, options=options)
        stream.height, stream.width = pictures[0].shape[:2]
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())


def packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


def video_of(root, camera, episode=0):
    return root / f"videos/observation.images.{camera}/chunk-000/file-{episode:03d}.mp4"


def write_hdf5(path, arrays, attributes=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
        for name, value in (attributes or {}).items():
            group, _, key = name.rpartition("/")
            file[group or "/"].attrs[key] = json.dumps(value) if isinstance(value, dict) else value


def write_aloha(path, steps=6, seed=0, **changes):
    """Returns its arrays. A change to None leaves that array out."""
    generator = np.random.default_rng(seed)
    arrays = {
        "action": generator.normal(size=(steps, 14)).astype(np.float32),
        "observations/qpos": generator.normal(size=(steps, 14)).astype(np.float32),
        "observations/qvel": generator.normal(size=(steps, 14)).astype(np.float32),
        "observations/images/cam_high": np.array([numbered(step) for step in range(steps)]),
    } | {name.replace("__", "/"): values for name, values in changes.items()}
    write_hdf5(path, {name: values for name, values in arrays.items() if values is not None}, {"sim": False})
    return arrays
