"""This module stores subtasks in LeRobot's column `language_persistent`, and parses that column.

Every frame holds the same list of all its episode's language rows. The rows have no place for who wrote them,
so we repeat each episode's subtasks, with their labellers, in a column of meta/episodes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embodia.datasets import subtasks
from embodia.datasets.subtasks import CREDITS, SUBTASK, Subtasks

LANGUAGE = "language_persistent"
FEATURE = {"dtype": "language", "shape": [1], "names": None}  # its entry in meta/info.json
LABELLED = "labelled_subtasks"  # the column of meta/episodes

type Cell = Sequence[Mapping[str, Any]]  # one frame's language rows

_ROW = pa.struct(
    [
        ("role", pa.string()),
        ("content", pa.string()),
        ("style", pa.string()),
        ("timestamp", pa.float32()),
        ("camera", pa.string()),
        ("tool_calls", pa.list_(pa.string())),
    ]
)


def column(own: Subtasks, timestamps: np.ndarray) -> pa.Array:
    """Return the column for one episode, whose frames have these float32 `timestamps`."""
    rows = [
        {
            "role": "assistant",
            "content": subtask.text,
            "style": SUBTASK,
            "timestamp": float(timestamps[subtask.start]),
        }
        for subtask in own
    ]
    return pa.array([rows], pa.list_(_ROW)).take(np.zeros(len(timestamps), np.int64))


def parse(cell: Cell, timestamps: np.ndarray, labelled: Any = None) -> Subtasks:
    """Return the subtasks among an episode's language rows. `labelled` is its value in `LABELLED`.

    As in LeRobot, a subtask starts at the first frame whose timestamp, in float32, is not before its own.
    """
    rows = sorted((row for row in cell if row["style"] == SUBTASK), key=lambda row: row["timestamp"])
    times = np.array([row["timestamp"] for row in rows], np.float32)
    starts = np.searchsorted(timestamps.astype(np.float32), times).tolist()
    texts = [row["content"] for row in rows]
    found = subtasks.within(
        subtasks.from_starts(zip(starts, texts, strict=True), "source"), range(len(timestamps))
    )
    # Another tool may have written the column anew, so a labeller counts only for the very same subtask.
    labellers = {(row["start"], row["text"]): row["by"] for row in labelled or () if row["by"] in CREDITS}
    return tuple(
        subtask.model_copy(update={"by": labellers.get((subtask.start, subtask.text), "source")})
        for subtask in found
    )


def other_styles(cell: Cell) -> list[str]:
    """List the kinds of language rows that are no subtasks, such as "plan" and "memory"."""
    return sorted({str(row["style"]) for row in cell} - {SUBTASK})
