"""This module decides which windows training sees, and in which order.

The window at each position of the order depends on the seed and that position alone.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from embodia.arithmetic import ceil_div
from embodia.datasets import copies, corrections, findings, layout
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import episode_column
from embodia.datasets.episode import Generated
from embodia.datasets.findings import FINDINGS
from embodia.datasets.held_out import Split, split_for
from embodia.datasets.shuffling import epoch_order
from embodia.datasets.windows import Window, Windows, WindowShape
from embodia.errors import InputError, suggestion
from embodia.schema import Schema
from embodia.wording import counted

_FROM_METADATA = {"aborted", "one_off_task"}  # these findings need no check by `ingest`
_PERIOD = 10_000  # the data sets' turns repeat after about this many spans
_SUBTASK_STREAM = 2**31  # part of a seed, and unlike any other stream's or source's number


class DataSettings(Schema):
    """These settings are the `data` section of a recipe, which filters and mixes the data sets."""

    weights: tuple[PositiveFloat, ...] | None = None
    """One number for each `--data`, in their order. Each data set gives samples in proportion to its weight.
    None weighs them by their numbers of windows.
    """

    windows_per_span: PositiveInt = 1
    """This many neighbouring windows are drawn together, and share their decoded frames. A larger number
    makes loading cheaper, and a batch less varied.
    """

    held_out: float = Field(0, ge=0, lt=1)
    """The share of each data set's episodes that training leaves out, so that checkpoints can be scored on
    them. Episodes that you hold out with `embodia edit` come on top.
    """

    successful_only: bool = False
    """Leaves out the episodes that are labelled as failures. Episodes without a label are kept."""

    tasks: tuple[str, ...] | None = None
    """Keeps only the episodes whose task contains one of these texts, in any letter case. None keeps all."""

    without: tuple[str, ...] = ()
    """Leaves out the episodes that have one of these findings of `embodia inspect`, such as `motionless` or
    `aborted`.
    """

    corrections: bool = False
    """If this is true, a recording of `embodia drive` gives only the frames in which a person took over
    from the policy. Ordinary demonstrations are used whole.
    """

    subtasks: float = Field(0, ge=0, le=1)
    """The share of the samples that get their subtask's text in place of the task. A frame without a subtask
    always gets the task.
    """

    ALWAYS_STORED = ("weights", "windows_per_span", "held_out", "successful_only", "tasks", "without")

    @field_validator("without")
    @classmethod
    def _refuse_unknown_findings(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in FINDINGS:
                raise ValueError(f"there is no finding '{name}'. {suggestion(name, FINDINGS)}")
        return names


def split(
    dataset: Dataset, settings: DataSettings, shape: WindowShape, sides: Split | None = None
) -> tuple[Windows, Windows]:
    """Return a data set's windows for training, and those of its held-out episodes that are scored.

    By default, the episodes take the sides that they have in a run which starts afresh.
    """
    if not is_checked_for(dataset, settings.without):
        raise InputError(f"{dataset.root} has no findings for data.without. Run `embodia ingest` on it.")
    if not len(dataset.kept):
        raise InputError(f"Every episode of {dataset.root} is dropped. Restore some with `embodia edit`.")
    episodes = wanted_episodes(dataset, settings)
    if not len(episodes):
        raise InputError(f"No episode of {dataset.root} passes the recipe's filters. Loosen its `data` keys.")
    sides = sides or split_for(dataset, settings.held_out)
    trained_on = episodes[~np.isin(episodes, sides.held_out)]
    if not len(trained_on):
        raise InputError(
            f"All {len(episodes)} usable episodes of {dataset.root} are held out. Lower data.held_out, or "
            "take back some marks with `embodia edit --reset`."
        )
    stretches = _stretches(dataset, episodes)
    is_corrected = settings.corrections and corrections.column_of(dataset) is not None
    if is_corrected:
        stretches = _only_corrections(dataset, stretches, trained_on)
    training, held_out = (
        Windows(dataset, stretches[np.isin(stretches[:, 0], side)], shape, is_corrected, settings.subtasks)
        for side in (trained_on, sides.scored)
    )
    if not len(training):
        raise InputError(
            f"{dataset.root} has no {'correction' if is_corrected else 'episode'} long enough for a window "
            f"of {shape.reach + 1} frames. Shorten the policy's chunk, or let it pad windows with "
            "--set policy.pad_windows=true."
        )
    return training, held_out


def is_checked_for(dataset: Dataset, names: Iterable[str]) -> bool:
    """Tell whether it is known which of a data set's episodes have these findings."""
    return "findings" in dataset.episodes.column_names or _FROM_METADATA.issuperset(names)


def _without_leaks(windows: Windows, datasets: Sequence[Dataset], splits: Sequence[Split]) -> Windows:
    """Leave out the episodes that were generated from one that this run holds out of any of `datasets`.

    An augmented copy and its original count as one episode.
    """
    origins = layout.generated(windows.dataset.episodes)
    if not any(origins):
        return windows
    held_out: set[tuple[str, int]] = set()
    their_originals: set[tuple[str, int]] = set()
    for dataset, sides in zip(datasets, splits, strict=True):
        records = copies.of_table(dataset.episodes)
        for episode in sides.held_out:
            held_out |= {(dataset.fingerprint, episode), (str(dataset.root), episode)}
            their_originals |= _names_of(records[episode])
    their_originals |= held_out

    pairs = zip(origins, copies.of_table(windows.dataset.episodes), strict=True)
    leaks = [
        episode
        for episode, (origin, copy_of) in enumerate(pairs)
        if origin and (_names_of(origin) & held_out or _names_of(copy_of or origin) & their_originals)
    ]
    kept = windows.without(leaks)
    if not len(kept):
        raise InputError(
            f"All of {windows.dataset.root} was generated from episodes that the recipe holds out. "
            "Lower data.held_out, or imagine more episodes."
        )
    return kept


def _names_of(record: Generated | copies.CopyOf | None) -> set[tuple[str, int]]:
    """Name the episode that a record points to, by its data set's fingerprint and also by its path.

    Appending to a data set changes its fingerprint, and no episode's number.
    """
    if record is None or not record.data:
        return set()
    return {(record.fingerprint, record.episode), (record.data, record.episode)}


def wanted_episodes(dataset: Dataset, settings: DataSettings) -> np.ndarray:
    """Return the indices of the episodes that pass the recipe's filters, and are not dropped."""

    is_wanted = np.zeros(len(dataset.lengths), bool)
    is_wanted[dataset.kept] = True
    if settings.successful_only:
        is_wanted &= [success is not False for success in episode_column(dataset.episodes, "success")]
    if settings.tasks is not None:
        texts = ["\n".join(tasks or ()).casefold() for tasks in episode_column(dataset.episodes, "tasks")]
        is_wanted &= [any(task.casefold() in text for task in settings.tasks) for text in texts]
    if settings.without:
        names = findings.of_table(dataset.episodes)
        is_wanted &= [set(settings.without).isdisjoint(own) for own in names]
    return np.flatnonzero(is_wanted)


def _stretches(dataset: Dataset, episodes: np.ndarray) -> np.ndarray:
    """Return the stretches for `Windows`: whole episodes, or their keep ranges if they have them."""
    keep_ranges = episode_column(dataset.episodes, "keep_ranges")
    rows = []
    for episode in episodes:
        length = dataset.lengths[episode]
        ranges = [(0, length)] if keep_ranges[episode] is None else keep_ranges[episode]
        rows += [(episode, start, min(end, length)) for start, end in ranges]
    return np.array(rows, np.int64).reshape(-1, 3)


def _only_corrections(dataset: Dataset, stretches: np.ndarray, trained_on: np.ndarray) -> np.ndarray:
    """Cut the stretches down to the frames that a person drove."""
    by_person = corrections.driven_by_person(dataset)
    rows = [
        (episode, max(start, first), min(end, stop))
        for episode, start, end in stretches.tolist()
        for first, stop in by_person[episode]
        if max(start, first) < min(end, stop)
    ]
    if not np.isin([episode for episode, _, _ in rows], trained_on).any():
        raise InputError(
            f"Nobody took over in the episodes of {dataset.root} that are left to train on, so "
            "data.corrections keeps none of it. Leave that data set out, or record some corrections with "
            "`embodia drive --teleop`."
        )
    return np.array(rows, np.int64)


class Mix:
    """A mix is an endless stream of windows from several data sets, which are its sources.

    The sources take turns by their weight, and give one span of neighbouring windows in each turn. Each
    source has its own epochs, and is shuffled again for every one.
    """

    def __init__(
        self, sources: Sequence[Windows], settings: DataSettings, seed: int, splits: Sequence[Split] = ()
    ) -> None:
        if settings.weights and len(settings.weights) != len(sources):
            counts = f"{counted('weight', len(settings.weights))} for {counted('data set', len(sources))}"
            raise InputError(f"The recipe's data.weights has {counts}. Give one for each --data.")
        datasets = [source.dataset for source in sources]
        splits = splits or [split_for(dataset, settings.held_out) for dataset in datasets]
        self.sources = [_without_leaks(source, datasets, splits) for source in sources]
        self._seed = seed
        self._windows_per_span = settings.windows_per_span
        self._spans_per_epoch = [ceil_div(len(source), self._windows_per_span) for source in self.sources]
        weights = np.array(settings.weights or [len(source) for source in self.sources], float)
        self._turns_per_period = np.maximum(np.round(_PERIOD * weights / weights.sum()), 1).astype(int)
        self._schedule = _interleave(self._turns_per_period)
        # A batch may straddle two epochs of each source.
        self._shuffle = lru_cache(maxsize=2 * len(sources))(self._make_shuffle)

    def take(self, positions: Iterable[int]) -> list[tuple[int, Window]]:
        """Return the windows at some positions of the stream, each after the index of its source."""
        taken = []
        places = ((*self.locate(position), position) for position in positions)
        for source, group in groupby(places, key=itemgetter(0)):
            _, numbers, own_positions = zip(*group, strict=True)
            windows = self.sources[source]
            draws = [self._draw(position) for position in own_positions] if windows.subtask_share else None
            taken += [(source, window) for window in windows.take(numbers, draws)]
        return taken

    def _draw(self, position: int) -> float:
        """Return the random number that decides whether the window at a position tells its subtask."""
        return np.random.default_rng([self._seed, _SUBTASK_STREAM, position]).random()

    def locate(self, position: int) -> tuple[int, int]:
        """Return the index of the source at a position of the stream, and the number of its window."""
        span, offset_in_span = divmod(position, self._windows_per_span)
        period, slot = divmod(span, len(self._schedule))
        source, turn = self._schedule[slot]
        earlier_spans = period * int(self._turns_per_period[source]) + turn
        epoch, span_in_epoch = divmod(earlier_spans, self._spans_per_epoch[source])
        order, shift = self._shuffle(source, epoch)
        number = int(order[span_in_epoch]) * self._windows_per_span + offset_in_span + shift
        return source, number % len(self.sources[source])

    def _make_shuffle(self, source: int, epoch: int) -> tuple[np.ndarray, int]:
        """Draw an order of the spans, and a shift that gives windows other neighbours in every epoch."""
        return epoch_order(
            [self._seed, source, epoch], self._spans_per_epoch[source], len(self.sources[source])
        )


def _interleave(turns_per_source: np.ndarray) -> list[list[int]]:
    """Spread each source's turns evenly over a period, and return [source, turn] for each slot of it."""
    times = np.concatenate([(np.arange(count) + 0.5) / count for count in turns_per_source])
    turns = [(source, turn) for source, count in enumerate(turns_per_source) for turn in range(count)]
    return np.array(turns)[np.argsort(times, kind="stable")].tolist()
