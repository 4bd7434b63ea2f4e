"""This module finds the scene in which one of LIBERO's demonstrations starts, so that it can be replayed."""

import re
from pathlib import PurePosixPath
from xml.etree import ElementTree

import h5py
import numpy as np

from embodia.datasets.origin import Origin
from embodia.datasets.readers import hdf5
from embodia.datasets.recording import Recording
from embodia.schema import Schema

VARIATION = "nominal"

_DEMO_NAME = re.compile(r"/data/demo_(?P<number>\d+)")


class Pose(Schema):
    """A pose places a body in the world, as MuJoCo's XML does."""

    pos: tuple[float, float, float] = (0, 0, 0)  # metres
    quat: tuple[float, float, float, float] = (1, 0, 0, 0)  # wxyz


class StartScene(Schema):
    """A start scene is all that sets one episode of a task apart from the others."""

    state: tuple[float, ...]  # MuJoCo's time, joint positions and joint velocities
    # The state does not place the fixtures, such as a stove, because no joint joins them to the world.
    fixed_bodies: dict[str, Pose]


def add_start_scene(recording: Recording, demo: h5py.Group) -> None:
    """Give a recording its origin and its start scene, if its file names one of LIBERO's tasks."""
    task_file = PurePosixPath(hdf5.text(demo.parent.attrs.get("bddl_file_name", "")))
    named = _DEMO_NAME.fullmatch(demo.name)
    states = recording.numbers.get("states", np.empty(0))
    if not (task_file.parent.name and named and len(states)):
        return
    try:
        model = hdf5.text(demo.attrs.get("model_file", ""))
        scene = StartScene(state=states[0].tolist(), fixed_bodies=fixed_bodies(model) if model else {})
    except (ElementTree.ParseError, ValueError):
        recording.notes.append("Its `model_file` or its first state is damaged, so it cannot be replayed.")
        return
    task = f"libero:{task_file.parent.name}/{task_file.stem}"
    recording.episode_id = str(Origin(task, VARIATION, int(named["number"])))
    recording.scene = scene.model_dump_json()


def fixed_bodies(model: str) -> dict[str, Pose]:
    """Return the poses of the bodies that a model's XML fixes to the world, by name."""
    poses = {}
    for body in ElementTree.fromstring(model).iterfind("worldbody/body[@name]"):
        if body.find("joint") is None:
            numbers = {key: body.attrib[key].split() for key in Pose.model_fields if key in body.attrib}
            poses[body.attrib["name"]] = Pose.model_validate(numbers)
    return poses
