"""What a reader yields: one episode's streams under the source's own names. A card makes an Episode of it."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode, Generated
from embodia.datasets.pictures import Footage
from embodia.datasets.video.clip import Clip
from embodia.platform.storage import Source

TASK = "task"  # the text that is the instruction, unless a card names others


@dataclass
class Recording:
    numbers: dict[str, np.ndarray] = field(default_factory=dict)  # each [rows, width]
    pictures: dict[str, Footage] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    labels: dict[str, list[str]] = field(default_factory=dict)  # for streams whose columns have names
    times: dict[str, np.ndarray] = field(default_factory=dict)  # seconds; empty if streams pair row by row
    unusable: dict[str, str] = field(default_factory=dict)  # why, for each stream that is not among those
    messages: dict[str, int] = field(default_factory=dict)  # by topic, in a log of messages
    implied_task: str = ""  # from a name, where the files hold no instruction; --task goes before it
    fps: float | None = None  # if the files say
    success: bool | None = None
    episode_id: str | None = None
    keep_ranges: list[tuple[int, int]] | None = None
    skew: float | None = None
    generated: Generated | None = None
    notes: list[str] = field(default_factory=list)

    def add_numbers(self, name: str, values: np.ndarray) -> None:
        width = int(np.prod(values.shape[1:]))
        if self.admits(name, width):
            self.numbers[name] = values.reshape(len(values), width)

    def add_video(
        self, name: str, source: Source, file: str, start: float = -math.inf, end: float = math.inf
    ) -> None:
        """A damaged video matters only if the card names it."""
        try:
            self.pictures[name] = Clip(file, partial(source.open, file), start, end)
        except BadEpisode as error:
            self.unusable[name] = str(error).removesuffix(".")

    def admits(self, name: str, width: int) -> bool:
        if width > limits.WIDEST_STREAM:
            self.unusable[name] = f"it has {width:,} values a row, over the limit of {limits.WIDEST_STREAM:,}"
        return 0 < width <= limits.WIDEST_STREAM

    def rate(self, name: str) -> float | None:
        """How often a stream with times has a sample."""
        gaps = np.diff(np.unique(self.times.get(name, [])))
        return float(1 / gaps[gaps < 3 * np.median(gaps)].mean()) if len(gaps) else None

    def describe(self) -> dict[str, str]:
        """A line about each stream, for people."""
        lines = {}
        for name, values in self.numbers.items():
            columns = f": {', '.join(self.labels[name])}" if name in self.labels else ""
            lines[name] = f"{len(values)} rows of {values.shape[1]}{self._at_rate(name)}{columns}"
        lines |= {name: f"{len(f)} pictures{self._at_rate(name)}" for name, f in self.pictures.items()}
        lines |= {name: f"text: {text[:80]}" for name, text in self.texts.items()}
        return lines | {name: f"unusable: {reason}" for name, reason in self.unusable.items()}

    def _at_rate(self, name: str) -> str:
        return f" at {rate:.4g} Hz" if (rate := self.rate(name)) else ""
