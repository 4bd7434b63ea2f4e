"""The loss and the action error on episodes that training never sees."""

from collections import deque
from collections.abc import Sequence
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
from embodia.training.layout import Layout
from embodia.training.prefetch import prefetched


class _Prepared(NamedTuple):
    sample: Any
    situation: Situation
    actions: np.ndarray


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
    reader, readers = dist.get_rank() // layout.sequence, layout.readers
    totals = np.zeros(3)
    for robot, windows in data:
        rounds = list(batched(windows.spread(count), readers * layout.micro_batch))
        counted = [len(everyones) > reader for everyones in rounds]
        # A rank with no window left repeats one, to take part in the collectives.
        mine = deque(everyones[reader::readers] or everyones[:1] for everyones in rounds)
        del rounds  # a window holds on to its decoded pictures
        loads = (mine.popleft() for _ in counted)
        with closing(prefetched(partial(_prepare, policy, robot), loads, threads, lambda w: w.span)) as ready:
            for counts, prepared in zip(counted, ready, strict=True):
                totals += _sums(policy, robot, prepared) * counts
    summed = torch.tensor(totals, dtype=torch.float32, device=device)
    dist.all_reduce(summed)
    loss, error, windows_seen = summed.tolist()
    return (
        {"held_out_loss": loss / windows_seen, "action_error": error / windows_seen} if windows_seen else {}
    )


def _prepare(policy: Policy, robot: int, window: Window) -> _Prepared:
    sample = policy.prepare(robot, window, np.random.default_rng([window.episode, window.frame]))
    return _Prepared(sample, situation_at(window), window.actions)


def _sums(policy: Policy, robot: int, prepared: Sequence[_Prepared]) -> np.ndarray:
    # The VAE stays compiled, because it needs more memory eagerly than the plan allows for.
    encoded = policy.encode([one.sample for one in prepared])
    with torch.compiler.set_stance("force_eager"):  # too few passes to repay compiling them
        loss = policy.loss(encoded)["loss"].sum().item()
        predicted = policy.act(robot, [one.situation for one in prepared])
    recorded = np.stack([one.actions[: predicted.shape[1]] for one in prepared])
    return np.array([loss, np.abs(predicted - recorded).mean(axis=(1, 2)).sum(), len(prepared)])


def situation_at(window: Window) -> Situation:
    window = window.until_now()
    cameras = [camera.name for camera in window.dataset.embodiment.cameras]
    history = [
        Observation({camera: window.pictures(camera)[i] for camera in cameras}, state)
        for i, state in enumerate(window.states)
    ]
    return Situation(window.task, history, seed=window.episode, step=window.frame)
