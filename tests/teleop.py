"""Recordings of a small arm, in which each picture shows its frame's number and each row tells its place."""

import numpy as np

from tests.datasets.helpers import convert, numbered, write_video

FPS = 10
TASK = "put the cube in the bowl"
CARD = """
format: folder
robot: arm
fps: 10
cameras: [{name: front, source: front}]
state: [{name: arm, source: table, names: [pan, lift], meaning: joint_position, unit: rad}]
action: [{name: arm, source: table, names: [pan_goal, lift_goal], meaning: joint_position, unit: rad}]
"""


def record(folder, numbers, frames=12, idle=0, task=TASK):
    """The action's first column is 1 + episode / 1000, and its second is a tenth of the frame."""
    for number in numbers:
        episode = folder / f"episode_{number}"
        write_video(episode / "front.mp4", list(map(numbered, range(frames))), FPS)
        lift = np.maximum(np.arange(frames), idle) / 10
        rows = [f"{1 + number / 1000},{goal - 0.05},{1 + number / 1000},{goal}" for goal in lift]
        (episode / "log.csv").write_text("\n".join(["pan,lift,pan_goal,lift_goal", *rows]))
        (episode / "task.txt").write_text(task)
    return folder


def ingest(recordings, out, **options):
    card = recordings.parent / "card.yaml"
    card.write_text(CARD)
    convert(recordings, out, card=str(card), **options)
    return out


def place(action):
    """Return the episode and the frame that an action was recorded in."""
    return round((float(action[0]) - 1) * 1000), round(float(action[1]) * 10)
