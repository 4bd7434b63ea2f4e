"""Writes a LeRobot v3 data set whose episodes share one video for each camera, and one table."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.datasets.helpers import write_video

FPS = 10


def write_v3(root, episodes, frames, cameras=("front",), width=2, rows_per_group=None, **video_options):
    """The pictures are noise, so that the videos are large. The action's first value is the row's index."""
    noise = np.random.default_rng(0)
    steps = np.arange(episodes * frames)
    numbers = np.arange(episodes)
    features = {"action": {"dtype": "float32", "shape": [width]}}
    rows = {"episode_index": numbers, "length": [frames] * episodes}
    rows |= {"dataset_from_index": numbers * frames, "dataset_to_index": (numbers + 1) * frames}
    rows |= {"data/chunk_index": numbers * 0, "data/file_index": numbers * 0}
    for camera in cameras:
        key = f"observation.images.{camera}"
        pictures = noise.integers(0, 256, (len(steps), 96, 128, 3), np.uint8)
        video = root / f"videos/{key}/chunk-000/file-000.mp4"
        write_video(video, pictures, FPS, qp="18", g="2", preset="ultrafast", **video_options)
        features[key] = {"dtype": "video", "shape": [96, 128, 3]}
        rows |= {f"videos/{key}/chunk_index": numbers * 0, f"videos/{key}/file_index": numbers * 0}
        rows[f"videos/{key}/from_timestamp"] = numbers * frames / FPS
        rows[f"videos/{key}/to_timestamp"] = (numbers + 1) * frames / FPS

    action = noise.random((len(steps), width), np.float32)
    action[:, 0] = steps
    data = {"action": list(action), "timestamp": steps % frames / FPS, "frame_index": steps % frames}
    data |= {"index": steps, "episode_index": steps // frames, "task_index": steps * 0}
    _write_table(root / "data/chunk-000/file-000.parquet", data, row_group_size=rows_per_group or frames)
    _write_table(root / "meta/episodes/chunk-000/file-000.parquet", rows)
    _write_table(root / "meta/tasks.parquet", {"task_index": [0], "task": ["Pick the cube"]})
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "features": features,
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def _write_table(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
