"""This module names the columns of a data set as its source did, and keeps columns of other names apart."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from embodia.datasets.card import Card, CardPart
from embodia.datasets.convert.staging import Staged
from embodia.datasets.episode import ACTION, EXTRA, STATE
from embodia.embodiment import Embodiment, Part, Parts

Labels = Mapping[str, Sequence[str]]  # the names of the columns, by stream or by extra feature


def usual_labels(episodes: Iterable[Staged]) -> Labels:
    """Return the names that most of the episodes have for each stream's columns."""
    counts: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for episode in episodes:
        for stream, labels in episode.labels.items():
            counts[stream][tuple(labels)] += 1
    return {stream: count.most_common(1)[0][0] for stream, count in counts.items()}


def of_features(description: Card | Embodiment, episodes: Sequence[Staged]) -> dict[str, list[str]]:
    """Return the column names of the action, of the state, and of each extra feature that has some."""
    usual = usual_labels(episodes)
    names = {key: list(labels) for key, labels in usual.items() if _names_extra(key, labels, episodes)}
    return names | {
        ACTION: _of_vector(description.action, usual),
        STATE: _of_vector(description.state, usual),
    }


def reordered_extras(
    arrays: Mapping[str, np.ndarray], episode: Staged, usual: Labels
) -> dict[str, np.ndarray]:
    """Return an episode's extra features that have the usual names, with their columns in the usual order."""
    return {
        key: arrays[key][:, [labels.index(name) for name in usual[key]]]
        for key, labels in episode.labels.items()
        if key.startswith(EXTRA) and key in arrays and _is_reordering(labels, usual[key])
    }


def misordered(card: Card, episodes: Mapping[str, Staged], reference: Iterable[Staged]) -> dict[str, str]:
    """Return a reason for each episode that has a column elsewhere than most `reference` episodes have it.

    Only the columns that the card picks by position count, as picking by name puts the others in order.
    """
    usual = usual_labels(reference)
    reasons = {}
    for name, episode in episodes.items():
        for part in card.action + card.state:
            own_stream = episode.labels.get(part.source, ())
            usual_stream = usual.get(part.source, ())
            own = _picked(part, own_stream)
            expected = _picked(part, usual_stream)
            has_moved = any(
                label != other and (label in usual_stream or other in own_stream)
                for label, other in zip(own, expected, strict=False)
            )
            if has_moved:
                reasons[name] = (
                    f"'{part.source}' has {', '.join(own)} where the others have {', '.join(expected)}. "
                    f"Give the card's part '{part.name}' `names` in place of `start` and `size`."
                )
    return reasons


def _is_reordering(labels: Sequence[str], usual: Sequence[str]) -> bool:
    return tuple(labels) != tuple(usual) and sorted(labels) == sorted(set(usual))


def _names_extra(key: str, usual: Sequence[str], episodes: Sequence[Staged]) -> bool:
    """Tell whether `key` is an extra feature, and has the names `usual` in every episode that has it."""
    having = (episode for episode in episodes if key in episode.columns)
    return key.startswith(EXTRA) and all(set(episode.labels.get(key, ())) == set(usual) for episode in having)


def _picked(part: CardPart, labels: Sequence[str]) -> Sequence[str]:
    """Return the names of a part's columns, given those of its stream. They are empty if it has none."""
    return part.names or labels[part.start : part.start + part.size]


def _of_vector(parts: Parts, usual: Labels) -> list[str]:
    """Name each column of a vector. A source's name that two parts share, as two arms do, is PART.NAME."""
    named = [(part, name) for part in parts for name in _of_part(part, usual)]
    counts = Counter(name for _, name in named)
    return [
        f"{part.name}.{name}" if counts[name] > 1 and name not in getattr(part, "names", ()) else name
        for part, name in named
    ]


def _of_part(part: Part, usual: Labels) -> Sequence[str]:
    """Name a part's columns as the source did, or else PART_NUMBER."""
    names = _picked(part, usual.get(part.source, ())) if isinstance(part, CardPart) else ()
    return names if len(names) == part.size else [f"{part.name}_{number}" for number in range(part.size)]
