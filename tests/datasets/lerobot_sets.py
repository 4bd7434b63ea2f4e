"""Writes small LeRobot data sets by hand. A frame's picture and numbers hold its place."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.datasets.helpers import number_in, numbered, write_video

FPS = 10
FRONT = "observation.images.front"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
DATA = "data/chunk-000/file-000.parquet"
V2_PATHS = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
V3_PATHS = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


def write_set(root, lengths=(6, 6), version="v3.0", names=("a", "b"), width=2, cameras=(FRONT,), **info):
    """Column c of frame n holds n + 100 c."""
    vector = {"dtype": "float32", "shape": [width], "names": names}
    features = {"action": vector, "observation.state": vector}
    features |= {camera: {"dtype": "video", "shape": [32, 48, 3]} for camera in cameras}
    ends = np.cumsum(lengths).tolist()
    places = [np.arange(end - length, end) for end, length in zip(ends, lengths, strict=True)]
    tables = [_rows(episode, frames, width) for episode, frames in enumerate(places)]
    episodes = [{"episode_index": n, "length": length, "tasks": ["pick"]} for n, length in enumerate(lengths)]
    tasks = [{"task_index": 0, "task": "pick"}, {"task_index": 1, "task": "place"}]
    (root / "meta").mkdir(parents=True)
    if version == "v3.0":
        write_table(root / DATA, pa.concat_tables(tables))
        for camera in cameras:
            write_frames(root / f"videos/{camera}/chunk-000/file-000.mp4", range(ends[-1]))
            for row, frames in zip(episodes, places, strict=True):
                row |= {f"videos/{camera}/chunk_index": 0, f"videos/{camera}/file_index": 0}
                row[f"videos/{camera}/from_timestamp"] = frames[0] / FPS
                row[f"videos/{camera}/to_timestamp"] = (frames[-1] + 1) / FPS
        rows = [row | {"data/chunk_index": 0, "data/file_index": 0} for row in episodes]
        write_table(root / EPISODES, pa.Table.from_pylist(rows))
        write_table(root / "meta/tasks.parquet", pa.Table.from_pylist(tasks))
    else:
        for episode, frames in enumerate(places):
            write_table(v2_table(root, episode), tables[episode])
            for camera in cameras:
                write_frames(v2_video(root, episode, camera), frames)
        for name, rows in (("episodes", episodes), ("tasks", tasks)):
            (root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    paths = V3_PATHS if version == "v3.0" else V2_PATHS
    usual = {"codebase_version": version, "robot_type": "arm", "fps": FPS, "features": features}
    (root / "meta/info.json").write_text(json.dumps(usual | paths | info))
    return root


def _rows(episode, frames, width):
    values = (frames[:, None] + 100.0 * np.arange(width)).tolist()
    steps = np.arange(len(frames))
    return pa.table(
        {
            "action": values,
            "observation.state": values,
            "timestamp": (steps / FPS).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, episode),
            "task_index": np.zeros_like(steps),
        }
    )


def v2_table(root, episode):
    return root / f"data/chunk-000/episode_{episode:06d}.parquet"


def v2_video(root, episode, camera=FRONT):
    return root / f"videos/chunk-000/{camera}/episode_{episode:06d}.mp4"


def write_frames(path, frames, fps=FPS):
    write_video(path, [numbered(frame) for frame in frames], fps=fps, preset="ultrafast", g="2")


def write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def edit_table(path, columns):
    table = pq.read_table(path)
    pq.write_table(pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns), path)


def declare(root, key, **feature):
    info = read_info(root)
    info["features"][key] = feature
    (root / "meta/info.json").write_text(json.dumps(info))


def add_images(root, key, picture, format="PNG", **feature):
    """Every row of a v3 data set gets this picture."""
    Image.fromarray(picture).save(data := io.BytesIO(), format)
    edit_table(root / DATA, {key: [{"bytes": data.getvalue()}] * len(pq.read_table(root / DATA))})
    declare(root, key, dtype="image", **feature)


def read_info(root):
    return json.loads((root / "meta/info.json").read_text())


def shown(dataset, camera="front"):
    """The number in each picture, as training decodes it."""
    numbers = []
    for episode, length in enumerate(dataset.lengths):
        out = np.empty((length, *dataset.picture_size(camera), 3), np.uint8)
        dataset.decode(camera, episode, 0, out)
        numbers += map(number_in, out)
    return numbers
