"""This module measures the loss and the action error on episodes that training never sees."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from embodia.datasets.windows import Window, Windows
from embodia.embodiment import Observation, Situation
from embodia.policies import Policy
from embodia.training import unreadable
from embodia.training.layout import Layout
from embodia.training.prefetch import prefetched


class _Example(NamedTuple):
    """An example is a held-out window, in the forms that the loss and the action error need."""

    sample: Any
    situation: Situation
    actions: np.ndarray  # as recorded, [steps, action_dim]


@torch.no_grad()
def measure(
    policy: Policy,
    data: Sequence[tuple[int, Windows]],
    count: int,
    layout: Layout,
    device: torch.device,
    threads: int = 1,
) -> dict[str, float]:
    """Score `count` windows of each data set, which `threads` decode meanwhile. Every rank calls it.

    The windows and their noise are the same at every step and in every layout.
    """
    totals = np.zeros(3)  # the sums that `_score` returns
    for robot, windows in data:
        micro_batches, weights = local_micro_batches(windows.spread(count), layout)
        prepare = partial(_prepare, policy, robot)
        with closing(prefetched(prepare, micro_batches, threads, lambda window: window.span)) as prepared:
            for weight in weights:
                with unreadable.agreeing():
                    examples = next(prepared)
                totals += _score(policy, robot, examples) * weight
    global_totals = torch.tensor(totals, dtype=torch.float32, device=device)
    dist.all_reduce(global_totals)
    loss, error, window_count = global_totals.tolist()
    if not window_count:
        return {}
    return {"held_out_loss": loss / window_count, "action_error": error / window_count}


def local_micro_batches[Item](
    items: Sequence[Item], layout: Layout
) -> tuple[Iterator[Sequence[Item]], list[int]]:
    """Return this rank's micro-batches of the held-out items, and the weight of each in the totals.

    A rank with no item left repeats one with a weight of 0, to take part in the collectives.
    """
    data_rank = dist.get_rank() // layout.sequence
    queue: deque[Sequence[Item]] = deque()
    weights = []
    for concurrent in batched(items, layout.data_parallel * layout.micro_batch):
        micro_batch = concurrent[data_rank :: layout.data_parallel]
        queue.append(micro_batch or concurrent[:1])
        weights.append(1 if micro_batch else 0)
    # A window holds on to its decoded pictures, so the queue lets go of each as it is used.
    return (queue.popleft() for _ in weights), weights


def _prepare(policy: Policy, robot: int, window: Window) -> _Example:
    sample = policy.prepare(robot, window, np.random.default_rng([window.episode, window.frame]))
    return _Example(sample, situation_at(window), window.actions)


def _score(policy: Policy, robot: int, examples: Sequence[_Example]) -> np.ndarray:
    """Return the sum of the losses, the sum of the mean absolute action errors, and the number of windows."""
    # The VAE stays compiled, because it needs more memory eagerly than the plan allows for.
    encoded = policy.encode([example.sample for example in examples])
    with torch.compiler.set_stance("force_eager"):  # there are too few micro-batches to repay compiling
        loss = policy.loss(encoded)["loss"].sum().item()
        predicted = policy.act(robot, [example.situation for example in examples])
    recorded = np.stack([example.actions[: predicted.shape[1]] for example in examples])
    error = np.abs(predicted - recorded).mean(axis=(1, 2)).sum()
    return np.array([loss, error, len(examples)])


def situation_at(window: Window) -> Situation:
    """Return what a policy would be told at a recorded window's present frame."""
    window = window.until_now()
    cameras = [camera.name for camera in window.dataset.embodiment.cameras]
    history = []
    for index, state in enumerate(window.states):
        pictures = {camera: window.pictures(camera)[index] for camera in cameras}
        history.append(Observation(pictures, state))
    return Situation(window.task, history, seed=window.episode, step=window.frame)
