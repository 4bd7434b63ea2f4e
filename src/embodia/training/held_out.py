"""The loss and the action error on episodes that training never sees."""

from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
import torch.distributed as dist

from embodia.datasets.windows import Window, Windows
from embodia.embodiment import Observation, Situation
from embodia.policies import Policy
from embodia.training.layout import Layout


@torch.no_grad()
def measure(
    policy: Policy, data: Sequence[tuple[int, Windows]], count: int, layout: Layout, device: torch.device
) -> dict[str, float]:
    """Every rank calls it. The windows and their noise are the same at every step and in every layout."""
    reader, readers = dist.get_rank() // layout.sequence, layout.readers
    totals = np.zeros(3)
    with torch.compiler.set_stance("force_eager"):  # too few passes to repay compiling them
        for robot, windows in data:
            for everyones in batched(windows.spread(count), readers * layout.micro_batch):
                mine = everyones[reader::readers]
                # A rank with no window left repeats one, to take part in the collectives.
                totals += _sums(policy, robot, mine or everyones[:1]) * bool(mine)
    summed = torch.tensor(totals, dtype=torch.float32, device=device)
    dist.all_reduce(summed)
    loss, error, windows_seen = summed.tolist()
    return (
        {"held_out_loss": loss / windows_seen, "action_error": error / windows_seen} if windows_seen else {}
    )


def _sums(policy: Policy, robot: int, windows: Sequence[Window]) -> np.ndarray:
    samples = [policy.prepare(robot, w, np.random.default_rng([w.episode, w.frame])) for w in windows]
    loss = policy.loss(policy.encode(samples))["loss"].sum().item()
    predicted = policy.act(robot, [situation_at(window) for window in windows])
    recorded = np.stack([window.actions[: predicted.shape[1]] for window in windows])
    return np.array([loss, np.abs(predicted - recorded).mean(axis=(1, 2)).sum(), len(windows)])


def situation_at(window: Window) -> Situation:
    cameras = [camera.name for camera in window.dataset.embodiment.cameras]
    history = [
        Observation({camera: window.pictures(camera)[i] for camera in cameras}, state)
        for i, state in enumerate(window.states)
    ]
    return Situation(window.task, history, seed=window.episode, step=window.frame)
