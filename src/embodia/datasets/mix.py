"""Which windows training sees, and in which order: a function of the seed and the position alone."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from embodia.datasets import layout
from embodia.datasets.dataset import Dataset
from embodia.datasets.findings import FINDINGS
from embodia.datasets.windows import Window, Windows, WindowShape
from embodia.errors import InputError, suggestion
from embodia.schema import Schema

_PERIOD = 10_000  # spans after which the turns of the data sets repeat


class DataSettings(Schema):
    weights: tuple[PositiveFloat, ...] | None = None  # one for each data set; by default, their sizes
    windows_per_span: PositiveInt = 1  # neighbouring windows that are drawn, and decoded, together
    held_out: float = Field(0, ge=0, lt=1)  # the share of episodes that is kept from training
    successful_only: bool = False  # episodes without a label are kept
    tasks: tuple[str, ...] | None = None  # keeps the episodes whose task contains one of these
    without: tuple[str, ...] = ()  # drops the episodes with one of these findings
    ALWAYS_STORED = ("weights", "windows_per_span", "held_out", "successful_only", "tasks", "without")

    @field_validator("without")
    @classmethod
    def _known_findings(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [name for name in names if name not in FINDINGS]:
            raise ValueError(f"there is no finding '{unknown[0]}'. {suggestion(unknown[0], FINDINGS)}")
        return names


def split(dataset: Dataset, settings: DataSettings, shape: WindowShape) -> tuple[Windows, Windows]:
    """A data set's windows for training, and those of its held-out episodes."""
    if settings.without and "findings" not in dataset.episodes.column_names:
        raise InputError(f"{dataset.root} has no findings for data.without. Run `embodia ingest` on it.")
    episodes = _wanted_episodes(dataset, settings)
    if not len(episodes):
        raise InputError(f"No episode of {dataset.root} passes the recipe's filters. Loosen its `data` keys.")
    held = np.isin(episodes, held_out_episodes(dataset, settings))
    training, held_out = (Windows(dataset, _stretches(dataset, episodes[m]), shape) for m in (~held, held))
    if not len(training):
        raise InputError(
            f"{dataset.root} has no episode long enough for a window of {shape.reach + 1} frames. "
            "Shorten the policy's chunk, or let it pad windows with --set policy.pad_windows=true."
        )
    return training, held_out


def held_out_episodes(dataset: Dataset, settings: DataSettings) -> np.ndarray:
    """Only real ones: a score on generated episodes would say nothing about the robot."""
    origins = layout.generated(dataset.episodes)
    real = np.array([episode for episode in _wanted_episodes(dataset, settings) if not origins[episode]], int)
    count = min(round(settings.held_out * len(real)), len(real) - 1)
    # Not the run's seed: runs that are compared must hold out the same episodes.
    return np.sort(np.random.default_rng(0).permutation(real)[:count])


def _without_copies(windows: Windows, settings: DataSettings, datasets: Sequence[Dataset]) -> Windows:
    """Leaves out what was generated from an episode that this run holds out of one of `datasets`."""
    origins = layout.generated(windows.dataset.episodes)
    if not any(origins):
        return windows
    held = {  # by its place too: appending changes a data set's fingerprint, and no episode's number
        (name, episode)
        for one in datasets
        for episode in held_out_episodes(one, settings)
        for name in (one.fingerprint, str(one.root))
    }
    kept = windows.without(
        [n for n, o in enumerate(origins) if o and {(o.fingerprint, o.episode), (o.data, o.episode)} & held]
    )
    if not len(kept):
        raise InputError(
            f"All of {windows.dataset.root} was generated from episodes that the recipe holds out. "
            "Lower data.held_out, or imagine more episodes."
        )
    return kept


def _column(dataset: Dataset, name: str) -> list:
    present = name in dataset.episodes.column_names
    return dataset.episodes[name].to_pylist() if present else [None] * len(dataset.lengths)


def _wanted_episodes(dataset: Dataset, settings: DataSettings) -> np.ndarray:
    def wanted(success: bool | None, tasks: list[str] | None, findings: list[str] | None) -> bool:
        text = "\n".join(tasks or ()).casefold()
        return (
            not (settings.successful_only and success is False)
            and (settings.tasks is None or any(task.casefold() in text for task in settings.tasks))
            and set(settings.without).isdisjoint(findings or ())
        )

    return np.flatnonzero(list(map(wanted, *(_column(dataset, c) for c in ("success", "tasks", "findings")))))


def _stretches(dataset: Dataset, episodes: np.ndarray) -> np.ndarray:
    """Whole episodes, or their keep ranges where the data set has them."""
    kept, lengths = _column(dataset, "keep_ranges"), dataset.lengths
    rows = [
        (episode, start, min(end, lengths[episode]))
        for episode in episodes
        for start, end in ([(0, lengths[episode])] if kept[episode] is None else kept[episode])
    ]
    return np.array(rows, np.int64).reshape(-1, 3)


class Mix:
    """An endless stream of windows. Data sets take turns by weight, and each is reshuffled when it ends."""

    def __init__(self, sources: Sequence[Windows], settings: DataSettings, seed: int) -> None:
        if settings.weights and len(settings.weights) != len(sources):
            counts = f"{len(settings.weights)} weights for {len(sources)} data sets"
            raise InputError(f"The recipe's data.weights has {counts}. Give one for each --data.")
        datasets = [source.dataset for source in sources]
        sources = [_without_copies(source, settings, datasets) for source in sources]
        self.sources, self._span, self._seed = sources, settings.windows_per_span, seed
        weights = np.array(settings.weights or [len(source) for source in sources], float)
        self._turns = np.maximum(np.round(_PERIOD * weights / weights.sum()), 1).astype(int)
        # Each data set's turns are spread evenly over the period.
        times = np.concatenate([(np.arange(n) + 0.5) / n for n in self._turns])
        owners = np.array([(source, turn) for source, n in enumerate(self._turns) for turn in range(n)])
        self._schedule = owners[np.argsort(times, kind="stable")].tolist()
        self._shuffle = lru_cache(maxsize=2 * len(sources))(self._make_shuffle)

    def take(self, positions: Iterable[int]) -> list[tuple[int, Window]]:
        """The windows at some positions of the stream, each with the number of its data set."""
        return [
            (source, window)
            for source, run in groupby(map(self.locate, positions), key=lambda place: place[0])
            for window in self.sources[source].take([number for _, number in run])
        ]

    def locate(self, position: int) -> tuple[int, int]:
        """The numbers of the data set and of its window."""
        span, within = divmod(position, self._span)
        period, slot = divmod(span, len(self._schedule))
        source, turn = self._schedule[slot]
        size = len(self.sources[source])
        epoch, draw = divmod(period * int(self._turns[source]) + turn, -(-size // self._span))
        order, shift = self._shuffle(source, epoch)
        return source, (int(order[draw]) * self._span + within + shift) % size

    def _make_shuffle(self, source: int, epoch: int) -> tuple[np.ndarray, int]:
        """An order of spans, and a shift that gives windows other neighbours in every epoch."""
        rng, size = np.random.default_rng([self._seed, source, epoch]), len(self.sources[source])
        return rng.permutation(np.arange(-(-size // self._span), dtype=np.uint32)), int(rng.integers(size))
