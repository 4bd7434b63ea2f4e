"""This module finds episodes whose numbers are in other units than the rest, such as degrees among radians.

Few formats store their units, so the sizes of the values are all the evidence. A smaller movement must not
count, which is why a difference has to show in most of a part's columns, or in a column like a gripper's.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.findings.motion import still_columns
from embodia.embodiment import Embodiment, Part, columns

_OUTLIERS = 0.02  # this fraction of a column's values is ignored at each end, so that a spike sets no scale
_LEAST_FACTOR = 15  # the nearest units are 57 apart, and other movements may hide some of that
_SAME_UNITS = 5  # episodes whose sizes are within this factor are surely in the same units
_LARGEST_IN_SI = math.tau  # a joint in radians, a position in metres and a fraction all stay below this
_AGREEING_COLUMNS = 3  # smaller values count only if this many columns differ by nearly the same factor
_AGREEING_FACTOR = 1.5
_GRIPPER_TOLERANCE = 0.05  # a gripper's reading may overshoot its range by this fraction
_KNOWN_FACTORS = {
    math.degrees(1): "degrees are to radians",
    100: "percentages are to fractions, or centimetres to metres",
    1000: "millimetres are to metres",
}
_MOST_OF_A_FOLDER = 0.75  # a folder is named in place of its episodes if more than this fraction are meant
_PLACES_NAMED = 3
_EPISODES_SAMPLED = 100  # of each data set, when data sets are compared

type Bounds = dict[str, np.ndarray]  # by `ACTION` and `STATE`: each column's low and high value, [2, width]


@dataclass(frozen=True)
class Mismatch:
    """A mismatch names episodes that seem to be in other units than most."""

    episodes: list[int]  # positions in what was compared
    detail: str  # for each episode's finding
    note: str  # a sentence about them all, which names both sides


def bounds(vectors: Mapping[str, np.ndarray]) -> Bounds:
    """Sum up an episode's action and state for `mismatches`. A column that does not move is NaN."""
    summary = {}
    for key in (ACTION, STATE):
        if key in vectors and vectors[key].size:
            values = vectors[key].astype(np.float32)
            ignored = min(math.ceil(_OUTLIERS * len(values)), len(values) // 5)
            summary[key] = np.sort(values, axis=0)[[ignored, -1 - ignored]]
            summary[key][:, still_columns(values)] = np.nan
    return summary


def mismatches(embodiment: Embodiment, sources: Sequence[str], episodes: Sequence[Bounds]) -> list[Mismatch]:
    """Compare the `bounds` of episodes. `sources` holds the location that each episode came from."""
    if len(episodes) < 2:
        return []
    factors_by_group: dict[tuple[bool, tuple[str, ...]], dict[str, float]] = defaultdict(dict)
    members: dict[tuple[bool, tuple[str, ...]], set[int]] = defaultdict(set)
    for quantity, factors in _quantities(embodiment, episodes):
        for is_larger, odd in ((True, np.flatnonzero(factors > 1)), (False, np.flatnonzero(factors < 1))):
            if len(odd):
                group = (is_larger, _places(sources, odd.tolist()))
                factor = float(np.median(factors[odd]))
                factors_by_group[group][quantity] = factor if is_larger else 1 / factor
                members[group].update(odd.tolist())
    found = []
    for group, factors_by_quantity in factors_by_group.items():
        is_larger, places = group
        odd_ones = sorted(members[group])
        rest = _places(sources, sorted(set(range(len(sources))) - members[group]))
        others = _listed(rest) if len(rest) <= _PLACES_NAMED else "the other episodes"
        found.append(_mismatch(odd_ones, factors_by_quantity, is_larger, _listed(places), others))
    return found


def between(datasets: Sequence[Dataset]) -> list[str]:
    """Return a warning for each difference in units among data sets that share an embodiment."""
    by_embodiment = defaultdict(list)
    for dataset in datasets:
        by_embodiment[dataset.embodiment].append(dataset)
    notes = []
    for embodiment, sharing in by_embodiment.items():
        if len(sharing) < 2:
            continue
        sources = []
        episodes = []
        for dataset in sharing:
            stride = len(dataset.kept) // _EPISODES_SAMPLED + 1
            for episode in dataset.kept[::stride]:
                sources.append(f"{dataset.root}: episode {episode}")
                episodes.append(bounds({key: dataset.episode_rows(key, episode) for key in (ACTION, STATE)}))
        notes += [mismatch.note for mismatch in mismatches(embodiment, sources, episodes)]
    return notes


def _quantities(embodiment: Embodiment, episodes: Sequence[Bounds]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of each part or gripper, with each episode's factor. That is 1 in the usual units."""
    for key, kind, parts in ((ACTION, "action", embodiment.action), (STATE, "state", embodiment.state)):
        if not parts:
            continue
        low, high = np.stack([episode[key] for episode in episodes], axis=1)
        for part, where in columns(parts):
            name = kind if len(parts) == 1 else f"{kind} {part.name}"
            factors = _part_factors(np.maximum(np.abs(low[:, where]), np.abs(high[:, where])))
            yield name, factors
            for column in range(where.start, where.stop) if _may_hold_gripper(part) else ():
                unexplained = np.where(factors == 1, high[:, column], np.nan)
                of_column = _gripper_factors(low[:, column], unexplained)
                yield name if part.size == 1 else f"{kind} column {column}", of_column


def _may_hold_gripper(part: Part) -> bool:
    return part.meaning in ("gripper", "other", "joint_position") or part.size == 1


def _usual_peaks(peaks: np.ma.MaskedArray) -> np.ma.MaskedArray:
    """Return each column's usual peak, given [episodes, columns], in the units that most episodes use."""
    sizes = np.ma.median(peaks, axis=1)
    if not sizes.count():
        return peaks[0]
    # A median of all could lie between two units, or take its columns from both.
    middle = np.quantile(sizes.compressed(), 0.5, method="lower")
    is_alike = (sizes > middle / _SAME_UNITS) & (sizes < middle * _SAME_UNITS)
    return np.ma.median(peaks[is_alike.filled(False)], axis=0)


def _part_factors(peak_values: np.ndarray) -> np.ndarray:
    """Return each episode's factor, given the peaks of a part's columns, [episodes, size]."""
    peaks = np.ma.masked_where(~(peak_values > 0), peak_values)
    usual = _usual_peaks(peaks)
    is_beyond_si = np.ma.filled(np.ma.maximum(peaks, usual) > _LARGEST_IN_SI, False)
    factors = np.ones(len(peaks))
    for power in (1, -1):  # larger values, and then smaller ones
        ratios = (peaks / usual) ** power
        typical = np.ma.median(ratios, axis=1).filled(1)
        differs = np.ma.filled(ratios > _SAME_UNITS, False)
        counts = differs.sum(axis=1)
        mostly_differs = (counts > 1) & (counts > ratios.count(axis=1) / 2)
        differing = np.ma.masked_where(~differs, ratios)
        spread = np.ma.filled(differing.max(axis=1) / differing.min(axis=1), np.inf)
        columns_agree = (counts >= _AGREEING_COLUMNS) & (spread < _AGREEING_FACTOR)
        is_credible = mostly_differs & (columns_agree | (differs & is_beyond_si).any(axis=1))
        is_odd = is_credible & (typical > _LEAST_FACTOR)
        if is_odd.any():
            # Once other units are known to occur, each episode belongs to the side that it is nearer to.
            is_odd |= typical > np.sqrt(np.median(typical[is_odd]))
            by_column = np.ma.median(peaks[is_odd], axis=0) / np.ma.median(peaks[~is_odd], axis=0)
            factors[is_odd] = np.ma.median(by_column)
    return factors


def _gripper_factors(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return each episode's factor in a column that opens from near 0, to 1 in some and far in others."""
    opens = (low >= -_GRIPPER_TOLERANCE * high) & (low < high / 2)
    factors = np.ones(len(high))
    is_small = opens & (high <= 1 + _GRIPPER_TOLERANCE)
    is_large = opens & (high > _LARGEST_IN_SI)
    if is_small.any() and is_large.any() and (is_small | is_large).mean() > 0.5:
        is_odd, is_usual = (is_large, is_small) if is_large.sum() <= is_small.sum() else (is_small, is_large)
        ratios = high[is_odd] / np.median(high[is_usual])
        factors[is_odd] = np.where(np.maximum(ratios, 1 / ratios) > _LEAST_FACTOR, ratios, 1)
    return factors


def _places(sources: Sequence[str], episodes: Sequence[int]) -> tuple[str, ...]:
    """Name some episodes briefly: by the outermost folders or files that hold little else."""

    def containers(source: str) -> list[str]:
        return [source[: separator.start()] for separator in re.finditer(r"(?<=[^/:])(/|: |$)", source)]

    totals = Counter(place for source in sources for place in containers(source))
    meant = Counter(place for episode in episodes for place in containers(sources[episode]))

    def is_meant(place: str) -> bool:
        return totals[place] < len(sources) and meant[place] > _MOST_OF_A_FOLDER * totals[place]

    outermost = (next(filter(is_meant, containers(sources[one])), sources[one]) for one in episodes)
    return tuple(dict.fromkeys(outermost))


def _listed(places: Sequence[str]) -> str:
    more = f" and {len(places) - _PLACES_NAMED} more" if len(places) > _PLACES_NAMED else ""
    return ", ".join(places[:_PLACES_NAMED]) + more


def _mismatch(
    episodes: list[int], factors: Mapping[str, float], is_larger: bool, places: str, others: str
) -> Mismatch:
    """Put a difference into words. `factors` holds one for each quantity, and each is above 1."""
    quantities_by_factor: dict[float, list[str]] = defaultdict(list)
    for quantity, factor in factors.items():
        alike = (other for other in quantities_by_factor if _are_alike(factor, other))
        quantities_by_factor[next(alike, factor)].append(quantity)
    sizes = " and ".join(
        f"{float(f'{factor:.2g}'):.0f} times ({', '.join(quantities)})"
        for factor, quantities in quantities_by_factor.items()
    )
    first = next(iter(factors.values()))
    nearest = min(_KNOWN_FACTORS, key=lambda known: abs(math.log(first / known)))
    likeness = f", as {_KNOWN_FACTORS[nearest]}" if _are_alike(first, nearest) else ""
    larger, smaller = (places, others) if is_larger else (others, places)
    note = (
        f"The units seem to differ: the values of {larger} are {sizes} those of {smaller}{likeness}. "
        "One normalisation cannot serve both, so convert one side or leave it out."
    )
    detail = f"its values are {sizes} the usual" if is_larger else f"the usual values are {sizes} its own"
    return Mismatch(episodes, detail, note)


def _are_alike(factor: float, other: float) -> bool:
    return max(factor / other, other / factor) < _AGREEING_FACTOR
