"""This module packs and unpacks the archives, and reads from their files what a user would notice."""

import platform
import shutil
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock

import embodia
from tests.datasets.helpers import numbered
from tests.support import ROOT

HERE = Path(__file__).parent
EXPECTED = "expected.json"  # in an archive: what the release that made it saw there


def versions():
    """List the releases that have an archive, oldest first."""
    found = [file.name.removesuffix(".tar.xz") for file in HERE.glob("*.tar.xz")]
    return sorted(found, key=lambda version: [int(part) for part in version.split(".")])


def unpack(version, folder):
    with tarfile.open(HERE / f"{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@contextmanager
def own_place(version):
    """Hold the folder that a release's archive is made in. It is empty at first, and is deleted afterwards.

    Stored files name each other by their whole paths, and some hashes cover those. So only in this place
    does an archive stand for a user's files after an upgrade.
    """
    folder = Path(f"/tmp/embodia-stored-{version}")
    with FileLock(f"{folder}.lock", mode=0o666):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder)


def pack(folder, version):
    """Write the archive, unless a file tells of the machine that made it."""
    private = [f"{ROOT}/", f"{sys.prefix}/", f"{Path.home()}/", f'"{platform.node()}"']
    for file in filter(Path.is_file, folder.rglob("*")):
        contents = file.read_bytes()
        for text in private:
            assert text.encode() not in contents, f"{file} names {text}"

    def without_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(HERE / f"{version}.tar.xz", "w:xz", preset=9) as archive:
        archive.add(folder, ".", filter=without_owner)


def first_actions(policy):
    """Return what a policy, or a run's last checkpoint, does in a fixed situation."""
    from embodia.checkpoints import loading
    from embodia.checkpoints.resolve import resolve
    from embodia.embodiment import Observation, Situation

    seen = Observation({"cam_high": numbered(3)}, np.linspace(-1, 1, 14, dtype=np.float32))
    loaded = loading.PolicyCache().load(resolve(str(policy))[-1])
    return loaded.act(0, [Situation("Fold the towel", [seen], seed=5, step=0)])[0]


def first_answer(planner):
    """Return the first tokens that a planner writes in a fixed situation, as text."""
    from embodia.checkpoints.planners import resolve_planner
    from embodia.policies import planning

    chat = planning.prompt(planning.Question([numbered(3)], "Fold the towel", []))
    [reply] = resolve_planner(str(planner)).load().reply([chat], max_tokens=8)
    return reply.text


def episodes_of(dataset):
    """Describe each episode of a data set, with its edits applied. The means stand for whole arrays."""
    from embodia.datasets import copies, corrections, layout

    data = embodia.open_dataset(dataset)
    records = {"copy_of": copies.of_table(data.episodes), "generated": layout.generated(data.episodes)}
    by_person = corrections.driven_by_person(data)
    return [
        {
            "number": episode.index,
            "frames": len(episode),
            "task": episode.task,
            "success": episode.success,
            "held_out": data.edits.of(episode.index).held_out,
            "subtasks": [[subtask.start, subtask.text] for subtask in episode.subtasks],
            "by_person": [list(stretch) for stretch in by_person[episode.index]],
            "actions": episode.actions.mean(axis=0).tolist(),
            "states": episode.states.mean(axis=0).tolist(),
            "brightness": {
                camera.name: episode.pictures(camera.name).mean(axis=(1, 2, 3)).tolist()
                for camera in data.embodiment.cameras
            },
        }
        | {name: own[episode.index].model_dump() for name, own in records.items() if own[episode.index]}
        for episode in data
    ]
