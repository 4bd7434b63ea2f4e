"""Helps the tests of `ingest` on a data set that exists."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np

from embodia.datasets.edits import Edits
from tests.datasets.helpers import contents, convert, numbered, write_aloha


def write_recordings(folder, seeds=(0, 1, 2)):
    """Episode `seed` has 4 + `seed` steps, and shows the numbers from 16 * `seed` on."""
    for index, seed in enumerate(seeds):
        pictures = np.array([numbered(16 * seed + step) for step in range(4 + seed)])
        write_aloha(folder / f"episode_{index}.hdf5", 4 + seed, seed, observations__images__cam_high=pictures)
    return folder


def as_lerobot(recordings, folder):
    """Writes a LeRobot data set anew, as LeRobot's tools do, and deletes the recordings."""
    shutil.rmtree(folder, ignore_errors=True)
    convert(recordings, folder, task="Fold")
    shutil.rmtree(folder / ".embodia")
    shutil.rmtree(recordings)
    return folder


def as_first_release(out):
    """Leaves only the bookkeeping that version 0.1.0 wrote."""
    path = out / ".embodia/ledger.json"
    ledger = json.loads(path.read_text())
    kept = {key: ledger[key] for key in ("sources", "episodes", "rejected")}
    path.write_text(json.dumps(kept | {"version": 1}))
    (out / ".embodia/checksums.json").unlink()


def edit(out, episode, **values):
    Edits.read(out).changed({episode: values}).write(out)


def notes(result):
    return "\n".join(result.summary["notes"])


class Killed(BaseException):
    pass


def resumed_after_each_kill(source, before, **options):
    """Kills `ingest` at each rename in turn, on a copy of `before`, and returns each repeat's result."""
    resumed, rename = [], Path.replace
    while True:
        out = shutil.copytree(before, before.with_name(f"killed-{len(resumed)}"))
        renames = iter(range(len(resumed)))

        def failing(path, target, renames=renames):
            if next(renames, None) is None:
                raise Killed
            return rename(path, target)

        try:
            with mock.patch.object(Path, "replace", failing):
                convert(source, out, **options)
            return resumed
        except Killed:
            resumed.append(contents(convert(source, out, **options).out))
