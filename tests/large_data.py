"""Made-up data sets with many rows, in DROID's shape. All their episodes show the same short videos."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embodia.datasets import layout
from embodia.datasets.episode import ACTION, STATE
from embodia.embodiment import width
from tests import robots

SHORTEST, LONGEST = 100, 480  # frames; DROID's episodes have 290 on average
TASKS = 3
_EPISODES_PER_FILE = 3000  # about 100 MB, as `ingest` and LeRobot write them


def make(root, rows, size=(32, 48)):
    """Write a data set of exactly `rows` frames, each with 8 actions and 8 states that wander."""
    robots.make_dataset(root, robots.DROID, TASKS, LONGEST, size)
    rng = np.random.default_rng(0)
    ends = np.cumsum(rng.integers(SHORTEST, LONGEST, rows // SHORTEST))
    edges = np.r_[0, ends[ends < rows], rows]
    lengths = np.diff(edges)
    numbers = np.arange(len(lengths))
    for file, first in enumerate(numbers[::_EPISODES_PER_FILE]):
        chosen = numbers[first : first + _EPISODES_PER_FILE]
        table = _frames(np.repeat(chosen, lengths[chosen]), edges, rng)
        pq.write_table(table, root / layout.DATA.format(chunk_index=0, file_index=file), row_group_size=2**16)

    path = root / layout.EPISODES.format(chunk_index=0, file_index=0)
    episodes = pq.read_table(path).take(numbers % TASKS)
    changes = {
        "episode_index": numbers,
        "length": lengths,
        "dataset_from_index": edges[:-1],
        "dataset_to_index": edges[1:],
        "data/file_index": numbers // _EPISODES_PER_FILE,
        "source": [f"lab/success/2024-01-01/episode_{number:06d}/trajectory.h5" for number in numbers],
    }
    for name, values in changes.items():
        episodes = episodes.set_column(episodes.column_names.index(name), name, pa.array(values))
    pq.write_table(episodes, path)
    totals = {"total_episodes": len(lengths), "total_frames": rows, "splits": {"train": f"0:{len(lengths)}"}}
    (root / layout.INFO).write_text(json.dumps(json.loads((root / layout.INFO).read_text()) | totals))
    return root


def _frames(episodes, edges, rng):
    """Return a data file's table, given the episode of each row."""
    index = edges[episodes[0]] + np.arange(len(episodes))
    frames = index - edges[episodes]
    columns = {}
    for key, parts in ((ACTION, robots.DROID.action), (STATE, robots.DROID.state)):
        values = np.sin(rng.normal(0, 0.05, (len(index), width(parts))).cumsum(axis=0)).astype(np.float32)
        columns[key] = pa.FixedSizeListArray.from_arrays(values.ravel(), width(parts))
    columns["timestamp"] = (frames / robots.DROID.fps).astype(np.float32)
    indices = {
        "frame_index": frames,
        "episode_index": episodes,
        "index": index,
        "task_index": episodes % TASKS,
    }
    return pa.table(columns | indices)
