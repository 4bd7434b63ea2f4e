"""This module notices when SAM 2 has lost an object, which would then be painted over.

SAM 2 gives an empty mask both for an object that is out of sight and for one that it has lost. The only
absence that can be told from a loss is that of an object which has slid out over the picture's edge.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from embodia.datasets.episode import BadEpisode

_MOST_KEPT = 0.9  # of the picture; with more, the masks have taken in the background
_MOST_WHEN_LEAVING = 0.2  # of an object's largest area in the episode
_EDGE = 0.02  # of the picture's shorter side


class _Sighting(NamedTuple):
    area: int  # pixels
    is_at_edge: bool


def checked_union(
    masks: Iterable[np.ndarray], names: Sequence[str], may_vanish: Collection[str], camera: str, frames: range
) -> Iterator[np.ndarray]:
    """Yield the union of each frame's masks, bool [objects, height, width]. Raise `BadEpisode` for a loss.

    `frames` holds their numbers as recorded, which are those that `embodia view` shows.
    """
    sightings: dict[str, list[_Sighting]] = {name: [] for name in names if name not in may_vanish}
    for frame, objects in zip(frames, masks, strict=True):
        union = objects.any(axis=0)
        if not union.any():
            raise BadEpisode(
                f"SAM 2 finds none of the clicked objects at frame {frame} of camera {camera}. Click on them "
                "there in `embodia view`, or trim the episode and augment into a new folder."
            )
        if union.mean() > _MOST_KEPT:
            raise BadEpisode(
                f"SAM 2's masks cover {union.mean():.0%} of frame {frame} of camera {camera}. Click on the "
                "objects there in `embodia view`, and with Shift on the background."
            )
        for name, mask in zip(names, objects, strict=True):
            if name in sightings:
                sightings[name].append(_Sighting(int(mask.sum()), _is_at_edge(mask)))
        yield union
    for name, own in sightings.items():
        lost = _first_loss(own)
        if lost is not None:
            raise BadEpisode(
                f"SAM 2 does not find '{name}' at frame {frames[lost]} of camera {camera}. Click on it there "
                "in `embodia view`, or, if it is hidden or absent, list it in --set may_vanish=[...]."
            )


def _is_at_edge(mask: np.ndarray) -> bool:
    width = max(round(_EDGE * min(mask.shape)), 1)
    return bool(mask.sum() > mask[width:-width, width:-width].sum())


def _first_loss(sightings: Sequence[_Sighting]) -> int | None:
    """Return the index of a frame without the object, next to one in which it was not leaving the picture."""
    largest = max(sighting.area for sighting in sightings)
    if not largest:
        return 0
    for index, (before, after) in enumerate(pairwise(sightings)):
        if bool(before.area) != bool(after.area):
            seen = max(before, after)
            if not seen.is_at_edge or seen.area > _MOST_WHEN_LEAVING * largest:
                return index + 1 if before.area else index
    return None
