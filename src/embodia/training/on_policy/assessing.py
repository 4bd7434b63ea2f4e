"""This module turns a round of episodes into the transitions that one rank learns from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embodia.arithmetic import ceil_div
from embodia.platform.cluster.ranks import from_all_ranks
from embodia.policies.exploring import Decision
from embodia.training.on_policy.workers import Played
from embodia.training.reinforcement.advantages import Outcome
from embodia.training.reinforcement.config import ReinforcementSettings
from embodia.training.reinforcement.objective import Assessed, Reinforcement, Transition

type _Key = tuple[int, int]  # the index of an episode, and that of a decision in it


class PlayedEpisode(NamedTuple):
    """A played episode has an outcome, and a place in a block that may lie on another node."""

    outcome: Outcome
    block: Played
    position: int


def valid_episodes(blocks: Sequence[Played]) -> list[PlayedEpisode]:
    """Return the episodes in which the policy gave only finite actions."""
    return [
        PlayedEpisode(outcome, block, position)
        for block in blocks
        for position, outcome in enumerate(block.summary.outcomes)
        if block.summary.valid[position]
    ]


def informative(episodes: Sequence[PlayedEpisode], settings: ReinforcementSettings) -> list[PlayedEpisode]:
    """Return the episodes that there is anything to learn from."""
    flags = settings.informative([episode.outcome for episode in episodes])
    return [episode for episode, flag in zip(episodes, flags, strict=True) if flag]


def transitions(
    episodes: Sequence[PlayedEpisode], own: range, objective: Reinforcement, micro_batch: int
) -> dict[int, Transition]:
    """Return the transitions at the positions `own` in the line of all decisions. Every rank calls this.

    A rank assesses its own decisions. Only their values go to the others, and each works out the targets.
    """
    settings = objective.settings
    outcomes = [episode.outcome for episode in episodes]
    line = [
        (number, index) for number, outcome in enumerate(outcomes) for index in range(len(outcome.starts))
    ]
    keys = line[own.start : own.stop]
    if settings.has_critic:
        keys += _after_time_limits(keys, outcomes)
    assessed, own_values = _assess(objective, _fetch(episodes, keys), micro_batch)
    values = _all_values(dict(zip(keys, own_values, strict=True)), outcomes) if settings.has_critic else None
    targets = [target for episode in settings.targets(outcomes, values) for target in episode]
    return {
        position: Transition(decision, targets[position])
        for position, decision in zip(own, assessed, strict=False)
    }


def _after_time_limits(keys: Sequence[_Key], outcomes: Sequence[Outcome]) -> list[_Key]:
    """Return the keys of the last observations of the truncated episodes that end within `keys`."""
    return [
        (number, index + 1)
        for number, index in keys
        if outcomes[number].truncated and index + 1 == len(outcomes[number].starts)
    ]


def _fetch(episodes: Sequence[PlayedEpisode], keys: Sequence[_Key]) -> list[Decision]:
    """Return decisions from the workers' nodes. Each block that holds some of them is fetched once."""
    fetched: dict[int, list[list[Decision]]] = {}  # by the id of each block
    decisions = []
    for number, index in keys:
        _, block, position = episodes[number]
        if id(block) not in fetched:
            fetched[id(block)] = block.bulk.get()
        decisions.append(fetched[id(block)][position][index])
    return decisions


def _assess(
    objective: Reinforcement, decisions: Sequence[Decision], micro_batch: int
) -> tuple[list[Assessed], list[float]]:
    """Assess decisions in as many calls as every other rank makes, since each call holds collectives."""
    calls = ceil_div(max(from_all_ranks(len(decisions))), micro_batch)
    assessed: list[Assessed] = []
    values: list[float] = []
    for call in range(calls):
        part = decisions[len(decisions) * call // calls : len(decisions) * (call + 1) // calls]
        own_assessed, own_values = objective.assess(part or decisions[:1])
        assessed += own_assessed[: len(part)]
        if own_values is not None:
            values += own_values[: len(part)].tolist()
    return assessed, values


def _all_values(own: dict[_Key, float], outcomes: Sequence[Outcome]) -> list[np.ndarray]:
    """Join the critic's values from all ranks into an array for each episode."""
    values = {key: value for of_rank in from_all_ranks(own) for key, value in of_rank.items()}
    return [
        np.array([values[number, index] for index in range(len(outcome.starts) + outcome.truncated)])
        for number, outcome in enumerate(outcomes)
    ]
