"""What every reader yields and the writer takes."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

ACTION = "action"
STATE = "observation.state"
IMAGES = "observation.images."
CAPTION_SEPARATOR = " | "  # between several wordings of one task, as in NVIDIA's DROID


class BadEpisode(Exception):
    """An episode that cannot be used. It is set aside with this reason, and the rest go on."""


@dataclass(frozen=True)
class Episode:
    task: str
    columns: dict[str, np.ndarray]  # each [frames, width]; ACTION is always there
    cameras: dict[str, Iterable[np.ndarray]]  # RGB uint8 [height, width, 3], decoded as they are asked for
    success: bool | None = None

    def __len__(self) -> int:
        return len(self.columns[ACTION])
