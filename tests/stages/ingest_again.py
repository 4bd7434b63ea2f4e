"""Helps the tests of `ingest` on a data set that exists."""

import json
import shutil

import numpy as np

from embodia.datasets.edits import Edits
from tests.datasets.helpers import convert, numbered, write_aloha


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
