"""What an evaluation worker runs: one checkpoint on one block of seeds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from embodia import simulators
from embodia.checkpoints import Checkpoint
from embodia.datasets import video
from embodia.embodiment import Embodiment, Situation, gripper_conversion
from embodia.errors import InputError
from embodia.eval.results import Row
from embodia.platform.files import replacing
from embodia.policies import Policy


@dataclass(frozen=True)
class Block:
    checkpoint: Checkpoint
    robot: int
    task: str
    seeds: tuple[int, ...]
    filmed: range


def choose_robot(checkpoint: Checkpoint, task: str, simulated: Embodiment, name: str | None) -> int:
    """The checkpoint's embodiment that can drive the simulator's robot."""
    robots = dict(enumerate(checkpoint.manifest.policy.robots))
    if name is not None:
        chosen = checkpoint.manifest.policy.robot_named(name)
        robots = {chosen: robots[chosen]}
    misfits = {number: robot.embodiment.misfits(simulated) for number, robot in robots.items()}
    nearest = min(misfits, key=lambda number: len(misfits[number]))
    if misfits[nearest]:
        raise InputError(
            f"{checkpoint.path} does not fit {task}: {'; '.join(misfits[nearest])}. "
            "Choose a suite with its robot, or train on recordings from this one."
        )
    return nearest


def converting(policy: Policy, robot: int, trained: Embodiment, simulated: Embodiment) -> simulators.Act:
    """The policy, speaking the simulator's conventions."""
    state_in = gripper_conversion(simulated.state, trained.state)
    action_out = gripper_conversion(trained.action, simulated.action)

    def act(situations: Sequence[Situation]) -> np.ndarray:
        translated = [
            replace(s, history=[replace(o, state=state_in(o.state)) for o in s.history]) for s in situations
        ]
        return action_out(policy.act(robot, translated))

    return act


class Evaluator:
    """It keeps its simulators and base model. Between a run's checkpoints, only trained tensors change."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self._simulator = cache(simulators.create)
        self._loaded: tuple[Checkpoint, Policy] | None = None

    def __call__(self, block: Block) -> list[Row]:
        checkpoint, simulator = block.checkpoint, self._simulator(block.task)
        policy = self._policy(checkpoint)
        trained = checkpoint.manifest.policy.robots[block.robot].embodiment
        act = converting(policy, block.robot, trained, simulator.embodiment)
        rows = []
        for outcome in simulator.run(block.seeds, act, policy.window.past, block.filmed):
            film = None
            if outcome.film:
                film = f"videos/{checkpoint.identity}/{re.sub(r'\W+', '-', block.task)}-{outcome.seed}.mp4"
                with replacing(self.out / film) as scratch:
                    video.encode(scratch, outcome.film, simulator.embodiment.fps)
            rows.append(
                Row(
                    checkpoint=str(checkpoint.path),
                    identity=checkpoint.identity,
                    step=checkpoint.step,
                    task=block.task,
                    seed=outcome.seed,
                    success=outcome.success,
                    steps=outcome.steps,
                    video=film,
                )
            )
        return rows

    def _policy(self, checkpoint: Checkpoint) -> Policy:
        import torch

        from embodia.platform import devices

        previous, policy = self._loaded or (None, None)
        if policy and previous == checkpoint:
            return policy
        manifest, self._loaded = checkpoint.manifest, None
        if not (
            policy
            and previous
            and (previous.spec, previous.manifest.precision) == (checkpoint.spec, manifest.precision)
        ):
            policy = checkpoint.spec.build(getattr(torch, manifest.precision))
        checkpoint.verify()
        device = devices.current()
        # A model that suits a CPU is too small to repay compiling it.
        compiled = device.type != "cpu" and not devices.missing_compiler(device)
        policy.load_for_acting(device, checkpoint.trained, compiled)
        self._loaded = checkpoint, policy
        return policy
