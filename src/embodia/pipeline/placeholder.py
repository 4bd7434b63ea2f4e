"""A few blank frames in the shape of a data set that is still to be made, for the checks that need one."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from embodia.datasets.convert import mapping, staging, writer
from embodia.datasets.convert.ledger import IngestTask
from embodia.datasets.convert.sources import Recordings, none_usable
from embodia.datasets.episode import ACTION, CRASHED, STATE, BadEpisode, Episode, Picture, reading
from embodia.datasets.layout import SideFile
from embodia.embodiment import Embodiment, width
from embodia.platform.cluster import forking

type Size = tuple[int, int]

_FRAMES = 4
_EPISODES_TRIED = 20
_UNSEEN_PICTURE = (128, 128)  # small, so that no job is refused for what is not known yet


def picture_sizes(recordings: Recordings, jobs: Sequence[IngestTask]) -> dict[str, Size]:
    """From the first episode that the card fits, of some from all over the source."""
    some, failures = jobs[:: -(-len(jobs) // _EPISODES_TRIED)], []
    for found in forking.map_apart(partial(_look, recordings), some, crashed=lambda _: CRASHED):
        if not isinstance(found, str):
            return found
        failures.append(found)
    raise none_usable(recordings.reader.source, f"{some[0].name}: {failures[0]}")


def _look(recordings: Recordings, job: IngestTask) -> dict[str, Size] | str:
    assert recordings.card
    try:
        with recordings.open(job.entry) as recording, reading():
            cameras = mapping.to_episode(recording, recordings.card).cameras
            return {name: _size(next(iter(footage))) for name, footage in cameras.items()}
    except BadEpisode as error:
        return str(error)


def _size(picture: Picture) -> Size:
    return picture.shape[:2] if isinstance(picture, np.ndarray) else (picture.height, picture.width)


def write(root: Path, embodiment: Embodiment, sizes: Mapping[str, Size]) -> Path:
    rng, vectors = np.random.default_rng(0), {ACTION: embodiment.action, STATE: embodiment.state}
    columns = {
        key: rng.random((_FRAMES, width(parts)), np.float32) for key, parts in vectors.items() if parts
    }
    episode = Episode(
        "A task of some six words",
        columns,
        {
            camera.name: [np.zeros((*sizes.get(camera.name, _UNSEEN_PICTURE), 3), np.uint8)] * _FRAMES
            for camera in embodiment.cameras
        },
    )
    staging.stage(episode, "stand-in", embodiment.fps, folder := root / ".staged")
    summary = staging.staged(folder)
    assert summary
    writer.assemble(root, [(folder, summary)], SideFile(embodiment=embodiment))
    return root
