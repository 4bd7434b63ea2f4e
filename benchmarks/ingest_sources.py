"""This module makes up the recordings that the benchmark of ingest converts, in three formats."""

import io
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from embodia.datasets.card import Encoding

EPISODES, FRAMES, FPS, WIDTH, HEIGHT = 4, 150, 15, 320, 180
CAMERAS = ("left", "right", "wrist")
FOLDER_CARD = {
    "format": "folder",
    "robot": "arm",
    "fps": FPS,
    "cameras": [{"name": name, "source": name} for name in CAMERAS],
    "state": [{"name": "arm", "meaning": "joint_position", "size": 14, "source": "table"}],
    "action": [{"name": "arm", "meaning": "joint_position", "size": 14, "source": "table"}],
}


def footage(seed: int) -> np.ndarray:
    """Return the pictures of a camera that sways over a detailed scene, with a little noise."""
    generator, size = np.random.default_rng(seed), (2 * WIDTH, 2 * HEIGHT)
    layers = (generator.integers(256, size=(n, 2 * n, 3), dtype=np.uint8) for n in (4, 16, 64))
    scene = np.average([Image.fromarray(layer).resize(size) for layer in layers], axis=0, weights=(4, 2, 1))
    sway = (np.sin(np.arange(FRAMES)[:, None] / (30, 40) + seed) + 1) / 2 * (HEIGHT, WIDTH)
    views = np.array([scene[y : y + HEIGHT, x : x + WIDTH].astype(np.uint8) for y, x in sway.astype(int)])
    return np.minimum(views, 252) + generator.integers(4, size=views.shape, dtype=np.uint8)


def joints(frames: int) -> np.ndarray:
    return np.sin(np.arange(frames)[:, None] / 20 + np.arange(14), dtype=np.float32)


def bare_encode(path: Path, frames: Any, encoding: Encoding) -> None:
    options = {"crf": encoding.crf, "preset": encoding.preset, "g": encoding.keyframe_every, "bf": 0}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {key: str(value) for key, value in options.items()})
        stream.width, stream.height, stream.thread_count = WIDTH, HEIGHT, 1
        for frame in frames:
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def as_frames(pictures: Any) -> Iterator[av.VideoFrame]:
    return (av.VideoFrame.from_numpy_buffer(picture, "rgb24") for picture in pictures)


def write_arrays(folder: Path, episodes: list[dict[str, np.ndarray]], repeats: int = 1) -> Path:
    folder.mkdir()
    for number, episode in enumerate(episodes):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = joints(FRAMES * repeats)
            for name, pictures in episode.items():
                file[f"observations/images/{name}"] = np.tile(pictures, (repeats, 1, 1, 1))
    return folder


def write_videos(folder: Path, episodes: list[dict[str, np.ndarray]], repeats: int = 1) -> Path:
    for number, episode in enumerate(episodes):
        (folder / str(number)).mkdir(parents=True)
        np.savetxt(folder / f"{number}/log.csv", joints(FRAMES * repeats), "%.6f", ",")
        for name, pictures in episode.items():
            frames = as_frames([*pictures] * repeats)
            bare_encode(folder / f"{number}/{name}.mp4", frames, Encoding(crf=23, keyframe_every=15))
    (folder / "card.yaml").write_text(json.dumps(FOLDER_CARD))
    return folder


def write_parquet(folder: Path, episodes: list[dict[str, np.ndarray]], repeats: int = 1) -> Path:
    """Write LeRobot v2.1 with one camera's PNG files inside the table, at Arrow's defaults."""

    def png(step: int) -> dict[str, Any]:
        picture = np.roll(episodes[0]["wrist"][step % FRAMES], step // FRAMES, axis=1)  # no two alike
        data = io.BytesIO()
        Image.fromarray(picture).save(data, "PNG", compress_level=1)
        return {"bytes": data.getvalue(), "path": f"{step}.png"}

    length, camera = FRAMES * repeats, "observation.images.wrist"
    (folder / "meta").mkdir(parents=True)
    table = pa.table({"action": joints(length).tolist(), camera: list(map(png, range(length)))})
    pq.write_table(table, folder / "0.parquet")
    features = {"action": {"dtype": "float32"}, camera: {"dtype": "image"}}
    info = {"codebase_version": "v2.1", "fps": FPS, "data_path": "0.parquet", "features": features}
    (folder / "meta/info.json").write_text(json.dumps(info))
    (folder / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "length": length}))
    (folder / "meta/tasks.jsonl").touch()
    return folder


def repeated(source: Path, times: int) -> Path:
    """Return a folder that holds the same episodes again and again, as links."""
    folder = source.with_name(f"{source.name}-{times}")
    for number in range(times):
        shutil.copytree(source, folder / str(number), copy_function=os.link)
    if (source / "card.yaml").exists():
        shutil.copy(source / "card.yaml", folder)
    return folder
