"""What the writer takes, whatever the source."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.schema import Schema

if TYPE_CHECKING:
    import av

ACTION = "action"
STATE = "observation.state"
IMAGES = "observation.images."
EXTRA = "extra."  # not `observation.`, which LeRobot's policies would take for an input
CAPTION_SEPARATOR = " | "  # between several wordings of one task, as in NVIDIA's DROID
CRASHED = "reading it crashed the worker, or took all its memory, each time. Copy it again."

# RGB uint8 [height, width, 3], or a decoded frame, which is encoded again with no trip through RGB.
type Picture = np.ndarray | av.VideoFrame


class BadEpisode(Exception):
    """An episode that cannot be used. It is set aside with this reason, and the rest go on."""


@contextmanager
def reading(what: str = "it") -> Iterator[None]:
    """A damaged file can make a parser raise anything. Each becomes a reason to set the episode aside."""
    try:
        yield
    except (BadEpisode, InputError):
        raise
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise  # our disk is at fault
        cause = f"{type(error).__name__}: {getattr(error, 'strerror', None) or error}".split("\n")[0]
        raise BadEpisode(f"{what} is truncated or damaged ({cause[:200]}). Copy it again.") from error


class Generated(Schema):
    """The origin of an episode whose pictures or actions a world model made."""

    mode: str
    checkpoint: str
    identity: str  # the checkpoint's, which stays when it is moved
    data: str  # the real data set, or folder of videos
    fingerprint: str  # of that
    episode: int  # in that
    state: Literal["recorded", "commanded", "absent"]  # what the state column holds


@dataclass(frozen=True)
class Episode:
    task: str
    columns: dict[str, np.ndarray]  # each [frames, width]; ACTION is always there
    cameras: dict[str, Iterable[Picture]]  # decoded as they are asked for
    success: bool | None = None
    embodiment: Embodiment | None = None  # without it, a jump cannot be told from a gripper that closes
    episode_id: str | None = None
    keep_ranges: list[tuple[int, int]] | None = None
    skew: float | None = None  # seconds between a frame and the farthest sample that stands for it
    widths: dict[str, int] = field(default_factory=dict)  # of the streams whose columns go by position
    notes: tuple[str, ...] = ()
    generated: Generated | None = None

    def __len__(self) -> int:
        return len(self.columns[ACTION])
