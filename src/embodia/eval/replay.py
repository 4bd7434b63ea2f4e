"""Recorded actions in place of a model's. If they fail, a convention is wrong, and no training helps."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.origin import Origin
from embodia.embodiment import Embodiment, Observation, Situation, gripper_conversion
from embodia.errors import InputError
from embodia.eval.eval_policy import Cell, EvalPolicy, fitting
from embodia.policies import Policy, PolicySpec
from embodia.schema import stable_json


def episodes_of(
    dataset: Dataset, simulated: Mapping[str, Embodiment], most: int
) -> dict[Cell, dict[int, int]]:
    """For each of the tasks that the data set has, its first episodes that did not fail, by scene seed."""
    found: dict[Cell, dict[int, int]] = defaultdict(dict)
    others = set()
    for number, about in enumerate(dataset.episodes.to_pylist()):
        if not (origin := Origin.parse(about.get("episode_id"))) or about.get("success") is False:
            continue
        if origin.task not in simulated:
            others.add(origin.task)
        elif len(scenes := found[origin.task, origin.variation]) < most:
            scenes.setdefault(origin.seed, number)
    if others and not found:
        raise InputError(
            f"{dataset.root} was recorded in {', '.join(sorted(others))}, and the suite has "
            f"{', '.join(simulated)}. Choose a suite with one of its tasks."
        )
    if not found:
        raise InputError(
            f"{dataset.root} does not say in which simulated scenes it was recorded, so it cannot be "
            "replayed. Give a data set that was ingested from `embodia record`."
        )
    for task, _ in found:
        fitting(str(dataset.root), {0: dataset.embodiment}, task, simulated[task])
    return found


def enter(
    dataset: Dataset,
    episodes: Mapping[Cell, Mapping[int, int]],
    simulated: Mapping[str, Embodiment],
    spec: PolicySpec,
    through: str | None,
) -> EvalPolicy:
    """The actions go into the rows of the policy `spec` and back. `through` is its name, if it has one."""
    import torch

    policy, embodiments = spec.build(torch.float32), dict(enumerate(r.embodiment for r in spec.robots))
    robot, embodiment = fitting(through or "The policy", embodiments, str(dataset.root), dataset.embodiment)
    name = f"{through} replaying {dataset.name}" if through else str(dataset.root)
    robots = {task: fitting(name, {robot: embodiment}, task, simulated[task]) for task, _ in episodes}
    recorded = {
        cell: {seed: _adapted(policy, robot, embodiment, dataset, number) for seed, number in scenes.items()}
        for cell, scenes in episodes.items()
    }
    about = dataset.fingerprint + stable_json(spec, exclude={"base"})
    return EvalPolicy(name, hashlib.sha256(about.encode()).hexdigest()[:16], None, robots, recorded=recorded)


def _adapted(
    policy: Policy, robot: int, embodiment: Embodiment, dataset: Dataset, episode: int
) -> np.ndarray:
    rows = slice(first := dataset.first_rows[episode], first + dataset.lengths[episode])
    states = gripper_conversion(dataset.embodiment.state, embodiment.state)(dataset.rows[STATE][rows])
    actions = gripper_conversion(dataset.embodiment.action, embodiment.action)(dataset.rows[ACTION][rows])
    task, done = dataset.tasks[dataset.rows["task_index"][first]], list[np.ndarray]()
    while (step := len(done)) < len(actions):
        history = [Observation({}, states[max(step - ago, 0)]) for ago in range(policy.window.past, -1, -1)]
        done.extend(policy.through_adapter(robot, Situation(task, history, 0, step), actions[step:]))
    return np.array(done)
