"""This module holds the rollout workers of reinforcement learning, which are built on those of `eval`."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from embodia.checkpoints.policy_ref import StoredPolicy
from embodia.errors import InputError
from embodia.platform.cluster import worker_pool
from embodia.platform.cluster.objects import Local, WithBulk
from embodia.policies.exploring import Decision, Explores
from embodia.rollout import Trajectory
from embodia.rollout.workers import (
    LONG_WAIT,
    ActionReply,
    ActionRequest,
    PolicyWorker,
    RolloutRequest,
    SimulatorWorker,
    WorkerSettings,
)
from embodia.simulators import Setup
from embodia.training.on_policy.weights import Weights
from embodia.training.reinforcement.advantages import Outcome
from embodia.training.reinforcement.config import ReinforcementSettings


@dataclass(frozen=True)
class WarmUp:
    """This job has a worker start a task's simulator and load the policy. It answers with the `Setup`."""

    task: str
    policy: StoredPolicy


@dataclass(frozen=True, kw_only=True)
class Block(RolloutRequest):
    """This job plays a block of episodes with one version of the weights."""

    weights: Weights
    groups: tuple[int, ...]  # of each episode
    objective: ReinforcementSettings | None  # without one, the policy does not explore


@dataclass(frozen=True)
class Summary:
    """A summary says what came of a block. It holds nothing that the policy saw."""

    outcomes: list[Outcome]
    valid: list[bool]  # of each episode: whether all its actions were finite
    seconds: float
    warnings: set[str]


# The bulk has each episode's decisions. For a critic, a truncated one has another for its last observation.
type Played = WithBulk[Summary, list[list[Decision]]]


class _Question(NamedTuple):
    """A question is a request for actions under one version of the weights."""

    request: ActionRequest
    weights: Weights | None = None
    noise: float | None = None


type _Answer = tuple[ActionReply, list[Decision]]


class LearningPolicyWorker:
    """This policy worker follows the learner's weights, and explores on request."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._worker = PolicyWorker(settings)
        self._version: str | None = None

    def __call__(self, question: _Question) -> _Answer:
        request, weights, noise = question
        policy = cast(Explores, self._worker.cache.load(request.policy))
        if weights and weights.version != self._version:
            self._version = None  # a load that fails half way leaves a mixture of two versions
            policy.load_trained(weights.tensors())
            self._version = weights.version
        if noise is None:
            return self._worker(request), []
        started = time.perf_counter()
        actions, decisions = policy.explore(request.robot, request.situations, noise)
        seconds = time.perf_counter() - started
        return ActionReply(actions, seconds, self._worker.cache.warning, None), decisions


class RolloutWorker:
    """A rollout worker plays blocks in its simulator, and keeps the decisions that the policy takes."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._simulators = SimulatorWorker(settings)
        self._own_policy = LearningPolicyWorker(settings)

    def __call__(
        self, job: WarmUp | Block, ask: Callable[[_Question], _Answer] | None = None
    ) -> Setup | Played:
        """Run a job. Without `ask`, which reaches a policy worker, the policy runs here."""
        ask = ask or self._own_policy
        if isinstance(job, Block):
            return self._play(job, ask)
        _, setup = self._simulators.open(job.task)
        worker_pool.expect(worker_pool.SERVICE, LONG_WAIT)
        ask(_Question(ActionRequest(job.policy, robot=0, situations=())))
        return setup

    def close(self) -> None:
        """End the simulator."""
        self._simulators.close()

    def _play(self, block: Block, ask: Callable[[_Question], _Answer]) -> Played:
        started = time.monotonic()
        objective = block.objective
        decisions: dict[int, list[Decision]] = defaultdict(list)  # by the seed of each episode's noise

        def answer(request: ActionRequest) -> ActionReply:
            reply, taken = ask(_Question(request, block.weights, objective.noise if objective else None))
            for situation, decision in zip(request.situations, taken, strict=False):
                decisions[situation.seed].append(decision)
            return reply

        rollout = self._simulators.collect(block, answer)
        trajectories = rollout.trajectories
        if objective and objective.reward == "simulator":
            _require_rewards(block.task, trajectories)
        summary = Summary(
            outcomes=list(map(Outcome.of, trajectories, block.groups)),
            valid=[not trajectory.invalid_action for trajectory in trajectories],
            seconds=time.monotonic() - started,
            warnings=rollout.warnings,
        )
        return WithBulk(summary, Local([decisions[trajectory.seed] for trajectory in trajectories]))


def _require_rewards(task: str, trajectories: Sequence[Trajectory]) -> None:
    if any(trajectory.actions and not trajectory.rewarded for trajectory in trajectories):
        raise InputError(f"{task} gives no rewards of its own. Give --set objective.reward=success.")
