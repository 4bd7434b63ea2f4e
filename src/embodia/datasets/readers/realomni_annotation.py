"""This module reads the task and the subtasks in RealOmni's message `VideoAnnotationV2`.

The message describes the whole video, and lists timed segments, each of which may list finer ones.
"""

from itertools import pairwise
from typing import Any

from embodia.datasets.recording import TASK, UNLABELLED_GAPS, Recording

_SHORTEST_GAP = 0.1  # seconds


def add_task(recording: Recording, annotation: Any) -> None:
    """Take the task from an annotation, unless an earlier one gave it.

    The schema does not say which text is the task, so this takes the first that reads as a sentence.
    """
    if TASK in recording.texts:
        return
    for _, value in annotation.ListFields():
        if isinstance(value, str) and " " in value.strip() and not value.startswith(("{", "[")):
            recording.texts[TASK] = value
            recording.notes.append("The task is assumed to be the first sentence in annotation_v2.")
            return


def add_subtasks(recording: Recording, annotation: Any) -> None:
    """Take the finest segments as the subtasks, unless an earlier annotation gave some.

    Their times count from the start of the recording, as its own do.
    """
    finest = [
        segment
        for parent in getattr(annotation, "segments_info", ())
        for segment in parent.sub_segments_info or [parent]
        if segment.fine_label.strip()
    ]
    if recording.timed_subtasks or not finest:
        return
    finest.sort(key=lambda segment: segment.start_time_s)
    recording.timed_subtasks = {segment.start_time_s: segment.fine_label for segment in finest}
    if any(later.start_time_s - earlier.end_time_s > _SHORTEST_GAP for earlier, later in pairwise(finest)):
        recording.notes.append(UNLABELLED_GAPS)
