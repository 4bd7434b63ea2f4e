"""This module writes a placeholder: a few blank frames in the shape of a data set that is still to be made.

The checks of later stages need a data set, and a placeholder lets them run before any work.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from embodia.arithmetic import ceil_div
from embodia.datasets.convert import mapping, staging, writer
from embodia.datasets.convert.ledger import IngestTask
from embodia.datasets.convert.sources import Recordings, no_usable_episode_error
from embodia.datasets.episode import ACTION, CRASHED, STATE, BadEpisode, Episode, Picture, reading
from embodia.datasets.layout import SideFile
from embodia.embodiment import Embodiment, width
from embodia.platform.cluster import forking

type Size = tuple[int, int]  # height and width, in pixels

_FRAMES = 4
_MAX_EPISODES_TRIED = 20
_UNKNOWN_SIZE = (128, 128)  # small, so that no job is refused for what is not known yet


def picture_sizes(recordings: Recordings, episodes: Sequence[IngestTask]) -> dict[str, Size]:
    """Return each camera's size in the first episode that the card fits, of a few from across the source."""
    candidates = episodes[:: ceil_div(len(episodes), _MAX_EPISODES_TRIED)]
    read_sizes = partial(_sizes_or_failure, recordings)
    failures = []
    for outcome in forking.map_forked(read_sizes, candidates, crashed=lambda _: CRASHED):
        if not isinstance(outcome, str):
            return outcome
        failures.append(outcome)
    raise no_usable_episode_error(recordings.reader.source, f"{candidates[0].name}: {failures[0]}")


def _sizes_or_failure(recordings: Recordings, episode: IngestTask) -> dict[str, Size] | str:
    """Return the size of each camera's first picture, or the reason why the episode cannot be used."""
    assert recordings.card
    try:
        with recordings.open(episode.entry) as recording, reading():
            cameras = mapping.to_episode(recording, recordings.card).cameras
            return {name: _size_of(next(iter(footage))) for name, footage in cameras.items()}
    except BadEpisode as error:
        return str(error)


def _size_of(picture: Picture) -> Size:
    return picture.shape[:2] if isinstance(picture, np.ndarray) else (picture.height, picture.width)


def write(root: Path, embodiment: Embodiment, sizes: Mapping[str, Size]) -> Path:
    """Write a data set of one episode, with black pictures and random actions and states, into `root`."""
    rng = np.random.default_rng(0)
    columns = {}
    for key, parts in ((ACTION, embodiment.action), (STATE, embodiment.state)):
        if parts:
            columns[key] = rng.random((_FRAMES, width(parts)), np.float32)
    cameras: dict[str, Iterable[Picture]] = {}
    for camera in embodiment.cameras:
        black = np.zeros((*sizes.get(camera.name, _UNKNOWN_SIZE), 3), np.uint8)
        cameras[camera.name] = [black] * _FRAMES
    episode = Episode("A task of some six words", columns, cameras)

    folder = root / ".staged"
    staging.stage(episode, "placeholder", embodiment.fps, folder)
    staged = staging.read_summary(folder)
    assert staged
    writer.assemble(root, [(folder, staged)], SideFile(embodiment=embodiment))
    return root
