"""This module makes the findings that compare the lengths and the tasks of a data set's episodes.

They take little time and change with every edit, so they are made when they are needed and never stored.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from embodia.datasets.edits import episode_column
from embodia.datasets.findings.finding import Finding

_FEWEST_TO_COMPARE = 3  # episodes
_ABORTED = 0.4  # an aborted episode is shorter than this fraction of the lower quartile of the lengths
# If a larger share of the episodes has a text of its own, that is how the data set is labelled.
_MOST_ONE_OFFS = 0.25
_TASK_CHARACTERS_SHOWN = 80


def compare(lengths: Mapping[int, int], tasks: Mapping[int, str]) -> dict[int, list[Finding]]:
    """Return the `aborted` and `one_off_task` findings. All three mappings are by the episode's number."""
    findings = defaultdict(list)
    if len(lengths) >= _FEWEST_TO_COMPARE:
        for episode, finding in (*_aborted(lengths, tasks), *_one_off_tasks(tasks)):
            findings[episode].append(finding)
    return dict(findings)


def of_table(episodes: pa.Table) -> list[list[str]]:
    """Return the names of each episode's findings, from the edited table meta/episodes alone.

    Dropped episodes are compared too, or dropping the shortest would make the next ones look aborted.
    """
    lengths = episode_column(episodes, "length")
    tasks = [texts[0] if texts else "" for texts in episode_column(episodes, "tasks")]
    compared = compare(dict(enumerate(lengths)), dict(enumerate(tasks)))
    names_by_episode = []
    for episode, stored in enumerate(episode_column(episodes, "findings")):
        names = [name for name in stored or () if not (name == "empty_task" and tasks[episode])]
        names_by_episode.append(names + [finding.name for finding in compared.get(episode, ())])
    return names_by_episode


def _aborted(lengths: Mapping[int, int], tasks: Mapping[int, str]) -> Iterator[tuple[int, Finding]]:
    """Yield the episodes that are far shorter than others of their task, or than all if those are few."""
    episodes_by_task = defaultdict(list)
    for episode in lengths:
        episodes_by_task[tasks[episode]].append(episode)

    def quartile_and_median(episodes: Iterable[int]) -> list[int]:
        return np.quantile([lengths[episode] for episode in episodes], [0.25, 0.5], method="higher").tolist()

    of_all = quartile_and_median(lengths)
    for episodes in episodes_by_task.values():
        quartile, median = quartile_and_median(episodes) if len(episodes) >= _FEWEST_TO_COMPARE else of_all
        for episode in episodes:
            if lengths[episode] < _ABORTED * quartile:
                yield episode, Finding("aborted", f"{lengths[episode]} frames, where {median} are usual")


def _one_off_tasks(tasks: Mapping[int, str]) -> Iterator[tuple[int, Finding]]:
    """Yield the episodes whose text no other has, if most share theirs. Such a text is often a slip."""
    counts = Counter(filter(None, tasks.values()))
    one_offs = [episode for episode, task in tasks.items() if counts[task] == 1]
    if not one_offs or len(one_offs) > _MOST_ONE_OFFS * counts.total():
        return
    [(commonest, count)] = counts.most_common(1)
    others = f'{count} have "{commonest[:_TASK_CHARACTERS_SHOWN]}"'
    for episode in one_offs:
        detail = f'no other episode has "{tasks[episode][:_TASK_CHARACTERS_SHOWN]}", and {others}'
        yield episode, Finding("one_off_task", detail)
