"""This module loads and runs a drive's policies in one thread, so that the control loop never waits."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from embodia.checkpoints.loading import PolicyCache
from embodia.embodiment import Observation, Situation
from embodia.errors import Unfinished
from embodia.policies import chunks
from embodia.policies.remote import ServerFault
from embodia.policies.remote.client import RemotePolicy, ServedPolicy
from embodia.realtime.controller import Controller
from embodia.realtime.executor import Request
from embodia.stages.drive.pairing import Pairing
from embodia.stages.drive.settings import DriveSettings

# This starts a policy afresh. Its argument gives the instruction, each time that the policy is asked.
type NewController = Callable[[Callable[[], str]], Controller[Observation]]

_WARM_UP_ROUNDS = 2  # an accelerator records its graph when it sees a shape for the second time


class PolicyThread:
    """This thread holds one model at a time. An accelerator keeps what it has warmed up for each thread."""

    def __init__(self, pairing: Pairing, settings: DriveSettings, compile: bool | None) -> None:
        self._policies = pairing.policies
        self._limits = pairing.limits
        self._settings = settings
        self._cache = PolicyCache(compile=compile)
        self._remotes = {
            index: RemotePolicy(policy.ref, jpeg=settings.jpeg)
            for index, policy in enumerate(pairing.policies)
            if isinstance(policy.ref, ServedPolicy)
        }
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="policy")
        self._warm: tuple[int, str] | None = None  # the policy and the task that were warmed up last

    def load(self, index: int) -> Future[chunks.Acting]:
        """Start to load a policy."""
        return self._thread.submit(self._load, index)

    def prepare(self, index: int, task: str, seed: int, observation: Observation) -> Future[NewController]:
        """Start to load a policy and warm it up for an episode. The result makes controllers for it."""
        return self._thread.submit(self._prepare, index, task, seed, observation)

    def close(self) -> None:
        """Let go of the models and the servers, once the answer under way is done."""
        self._thread.submit(self._cache.close)
        for remote in self._remotes.values():
            self._thread.submit(remote.close)
        self._thread.shutdown(wait=False)

    def _load(self, index: int) -> chunks.Acting:
        return self._remotes.get(index) or self._cache.load(self._policies[index].ref)

    def _prepare(self, index: int, task: str, seed: int, observation: Observation) -> NewController:
        paired = self._policies[index]
        past = paired.ref.past
        policy = self._load(index)

        def predict(situation: Situation) -> np.ndarray:
            return chunks.whole_chunks(policy, paired.robot, [situation])[0]

        if self._warm != (index, task):
            _warm_up(predict, Situation(task, [observation] * (past + 1), seed, step=0))
            self._warm = (index, task)
        timeout = self._settings.timeout
        if isinstance(policy, RemotePolicy):
            policy.timeout = timeout  # only a server's first answers may wait for its compiler

        def new_controller(instruction: Callable[[], str]) -> Controller[Observation]:
            def ask(history: Sequence[Observation], request: Request) -> Future[np.ndarray]:
                return self._thread.submit(
                    predict, Situation(instruction(), history, seed, **request._asdict())
                )

            return Controller(ask, self._limits[index], past, chunks.executed_length(policy), timeout)

        return new_controller


def _warm_up(predict: Callable[[Situation], np.ndarray], situation: Situation) -> None:
    """Ask in both ways that an episode will, so that no answer in it waits for a compiler."""
    try:
        for _ in range(_WARM_UP_ROUNDS):
            chunk = predict(situation)
            predict(replace(situation, previous_actions=np.nan_to_num(chunk), delay=1))
    except ServerFault as fault:
        raise Unfinished(f"{fault} Start the server again, and repeat the command.") from fault
