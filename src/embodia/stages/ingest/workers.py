"""This module runs a job for each of some episodes, on Ray or in a forked process."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from embodia.platform import cluster, progress
from embodia.platform.cluster import forking, stream

# So little work is done here before Ray would have started.
_MAX_EPISODES_WITHOUT_RAY = 8
_MAX_BYTES_WITHOUT_RAY = 64 << 20
_REMOTE_SAMPLE = 4  # episodes


def map_episodes[Job, Result](
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    size: int,
    workers: int | None,
    crashed: Callable[[Job], Result],
) -> Iterator[Result]:
    """Yield each job's result in any order, or `crashed(job)`. The jobs read `size` bytes in all."""
    is_small = len(jobs) <= _MAX_EPISODES_WITHOUT_RAY and size <= _MAX_BYTES_WITHOUT_RAY
    if not jobs or (is_small and workers is None and cluster.is_private()):
        return forking.map_forked(function, jobs, crashed=crashed)
    return stream.map_stream(function, jobs, workers, crashed=crashed)


def check_episodes[Job, Result](
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    size: int,
    workers: int | None,
    crashed: Callable[[Job], Result],
) -> list[Result]:
    """Return what `map_episodes` yields, and show the progress meanwhile."""
    results: list[Result] = []
    if jobs:
        with progress.bar("check", len(jobs)) as show_progress:
            for result in map_episodes(function, jobs, size, workers, crashed):
                results.append(result)
                show_progress(len(results))
    return results


def worth_reading_again[Job](jobs: Sequence[Job], is_remote: bool) -> list[Job]:
    """Return the jobs of all episodes of a local source, or of a few evenly spread ones of a remote one."""
    if not is_remote or len(jobs) <= _REMOTE_SAMPLE:
        return list(jobs)
    return [jobs[index] for index in np.linspace(0, len(jobs) - 1, _REMOTE_SAMPLE).astype(int)]
