"""This module defines the episode that the writer takes from any source, and the error that refuses one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from embodia.datasets.copies import CopyOf
from embodia.datasets.subtasks import Subtasks
from embodia.embodiment import Embodiment
from embodia.errors import OUT_OF_SPACE, InputError, StandIn
from embodia.schema import Schema

if TYPE_CHECKING:
    import av

# These are the names, or the prefixes of the names, of a data set's features.
ACTION = "action"
STATE = "observation.state"
IMAGES = "observation.images."
EXTRA = "extra."  # not `observation.`, which LeRobot's policies would take for an input

CAPTION_SEPARATOR = " | "  # between several wordings of one task, as in NVIDIA's DROID
CRASHED = "reading it crashed the worker, or took all its memory, each time. Copy it again."

_LONGEST_CAUSE = 200  # characters

# A picture is RGB uint8 [height, width, 3], or a decoded frame, which is encoded with no trip through RGB.
type Picture = np.ndarray | av.VideoFrame


class BadEpisode(Exception):
    """This error says why an episode cannot be used. The episode is set aside, and the others go on.

    The message is shown after the episode's name, so it starts in lower case: "it has no steps."
    """


@contextmanager
def reading(what: str = "it") -> Iterator[None]:
    """Turn any error in the block into a `BadEpisode`, because a damaged file can make a parser raise any.

    `what` names the damaged thing in the message. An `InputError` and a full disk are not the episode's
    fault, so they pass through.
    """
    try:
        yield
    except StandIn as error:
        raise BadEpisode(str(error)) from error
    except (BadEpisode, InputError):
        raise
    except Exception as error:
        if getattr(error, "errno", None) in OUT_OF_SPACE:
            raise
        detail = getattr(error, "strerror", None) or error
        first_line = f"{type(error).__name__}: {detail}".split("\n")[0]
        cause = first_line[:_LONGEST_CAUSE]
        raise BadEpisode(f"{what} is truncated or damaged ({cause}). Copy it again.") from error


class Generated(Schema):
    """This record gives the origin of an episode whose pictures or actions a world model made."""

    mode: str  # the --mode of `embodia imagine`
    checkpoint: str  # the name or path of the world model
    identity: str  # the checkpoint's identity, which stays the same when it is moved
    data: str  # the location of the real data set, or folder of videos, that the model started from
    fingerprint: str  # the fingerprint of `data`
    episode: int  # the index of the real episode in `data`
    # The state column holds the real episode's states, or each frame's previous action, or is left out.
    state: Literal["recorded", "commanded", "absent"]


@dataclass(frozen=True)
class Episode:
    """An episode is ready to be written: every column and every camera has one entry for each frame."""

    task: str  # the instruction, with `CAPTION_SEPARATOR` between several wordings
    columns: dict[str, np.ndarray]  # each [frames, width], by the feature's name. `ACTION` is always there
    cameras: dict[str, Iterable[Picture]]  # decoded as they are asked for, and perhaps only once
    success: bool | None = None
    embodiment: Embodiment | None = None  # without it, a jump cannot be told from a gripper that closes
    episode_id: str | None = None
    keep_ranges: list[tuple[int, int]] | None = None  # the frames to train on, each [start, end). None is all
    skew: float | None = None  # seconds between a frame and the farthest sample that stands for it
    # These are the widths of the source's streams whose columns the card picks by position.
    widths: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # sentences for the user
    generated: Generated | None = None
    # These are the source's names for the columns of the streams in `widths`, and of the extra features.
    labels: dict[str, list[str]] = field(default_factory=dict)
    # This gives each instruction that replaces the one before it, by the frame at which it does.
    later_tasks: dict[int, str] = field(default_factory=dict)
    trimmed_from: int | None = None  # the checksum of the rows before a trim, if the episode has had one
    scene: str | None = None  # the first state of a simulated scene that no seed gives
    subtasks: Subtasks = ()  # in order, and each starts inside the episode
    copy_of: CopyOf | None = None  # the original, if the episode is an augmented or replayed copy

    def __len__(self) -> int:
        return len(self.columns[ACTION])
