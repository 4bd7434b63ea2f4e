"""This module evaluates recorded actions in place of a model's, in the scenes that they were recorded in.

The actions pass through a policy's transform and back. If they then fail, the transform or the data's
description is wrong, and no training will help.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.origin import Origin
from embodia.embodiment import Embodiment, Observation, Situation
from embodia.errors import InputError
from embodia.eval.eval_policy import Cell, EvalPolicy, matching_robot
from embodia.policies import Policy, PolicySpec
from embodia.policies.conversion import Conversion, VectorConversion
from embodia.schema import stable_json


def choose_episodes(
    dataset: Dataset, simulated: Mapping[str, Embodiment], most: int, options: Mapping[str, Any] | None = None
) -> dict[Cell, dict[int, int]]:
    """Choose the episodes to replay, and return their indices by task and variation, and then by scene seed.

    They are the first `most` of each task in `simulated` that did not fail, and are not dropped or trimmed at
    their start. The simulators' `options` let a refusal name those that would mend it.
    """
    episodes: dict[Cell, dict[int, int]] = defaultdict(dict)
    other_tasks = set()
    kept_episodes = dataset.episodes.take(dataset.kept).to_pylist()
    for index, metadata in zip(dataset.kept.tolist(), kept_episodes, strict=True):
        origin = Origin.parse(metadata.get("episode_id"))
        if not origin or metadata.get("success") is False:
            continue
        if not dataset.edits.of(index).keeps_start:  # its actions would not fit the scene's first state
            continue
        if origin.task not in simulated:
            other_tasks.add(origin.task)
            continue
        by_seed = episodes[origin.task, origin.variation]
        if len(by_seed) < most:
            by_seed.setdefault(origin.seed, index)
    if other_tasks and not episodes:
        raise InputError(
            f"{dataset.root} was recorded in {', '.join(sorted(other_tasks))}, and the suite has "
            f"{', '.join(simulated)}. Choose a suite with one of its tasks."
        )
    if not episodes:
        raise InputError(
            f"{dataset.root} does not say in which simulated scenes it was recorded, so it cannot be "
            "replayed. Give a data set that was ingested from `embodia record`, with episodes that are not "
            "dropped, failed or trimmed at their start."
        )
    for task, _ in episodes:  # this refuses another robot
        recorded = {0: dataset.embodiment}
        matching_robot(str(dataset.root), recorded, task, simulated[task], converted=True, options=options)
    return episodes


def replay_policy(
    dataset: Dataset,
    episodes: Mapping[Cell, Mapping[int, int]],
    simulated: Mapping[str, Embodiment],
    spec: PolicySpec,
    through: str | None,
) -> EvalPolicy:
    """Return a policy that replays `episodes`, after a round trip through the transform of `spec`.

    `through` is the name of the policy that `spec` belongs to, if it has one.
    """
    import torch

    policy = spec.build(torch.float32)
    embodiments = {index: robot.embodiment for index, robot in enumerate(spec.robots)}
    robot, embodiment = matching_robot(
        through or "The policy", embodiments, str(dataset.root), dataset.embodiment, converted=True
    )
    name = f"{through} replaying {dataset.name}" if through else str(dataset.root)
    robots = {
        task: matching_robot(name, {robot: embodiment}, task, simulated[task], converted=True)
        for task, _ in episodes
    }
    recorded = {}
    for cell, by_seed in episodes.items():
        recorded[cell] = {
            seed: _round_trip(policy, robot, embodiment, dataset, index) for seed, index in by_seed.items()
        }
    description = dataset.fingerprint + (dataset.edits.digest or "") + stable_json(spec, exclude={"base"})
    identity = hashlib.sha256(description.encode()).hexdigest()[:16]
    conversions = dict.fromkeys(
        phrase
        for task in robots
        for phrase in VectorConversion(dataset.embodiment.action, simulated[task].action).describe("action")
    )
    return EvalPolicy(
        name, identity, step=None, robots=robots, recorded=recorded, conversions=list(conversions)
    )


def _round_trip(
    policy: Policy, robot: int, embodiment: Embodiment, dataset: Dataset, episode: int
) -> np.ndarray:
    """Pass an episode's actions through the transform, chunk by chunk. Return [steps, action_dim]."""
    conversion = Conversion(embodiment, dataset.embodiment)
    states = conversion.states(dataset.episode_rows(STATE, episode))
    actions = conversion.actions.inverse(dataset.episode_rows(ACTION, episode))
    instruction = dataset.task_at(episode)
    replayed: list[np.ndarray] = []
    while len(replayed) < len(actions):
        step = len(replayed)
        history = [Observation({}, states[max(step - ago, 0)]) for ago in range(policy.window.past, -1, -1)]
        situation = Situation(instruction, history, seed=0, step=step)
        replayed.extend(policy.through_adapter(robot, situation, actions[step:]))
    return np.array(replayed)
