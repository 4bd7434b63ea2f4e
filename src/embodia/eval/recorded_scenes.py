"""This module hands a simulator the start scenes that a data set stores, for a replay of its episodes."""

from dataclasses import replace

from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import episode_column
from embodia.datasets.origin import SCENE, Origin
from embodia.eval.replay import choose_episodes
from embodia.eval.resolved_suite import ResolvedSuite


def with_recorded_scenes(resolved: ResolvedSuite, dataset: Dataset) -> ResolvedSuite:
    """Add the simulator's option `recorded_scenes`, if the episodes to replay store their start scenes."""
    stored = episode_column(dataset.episodes, SCENE)
    if not any(stored):
        return resolved
    chosen = choose_episodes(dataset, resolved.embodiments, resolved.suite.episodes, resolved.options)
    scenes = {
        str(Origin(task, variation, seed)): stored[episode]
        for (task, variation), episodes in chosen.items()
        for seed, episode in episodes.items()
        if stored[episode]
    }
    return replace(resolved, options={**resolved.options, "recorded_scenes": scenes})
