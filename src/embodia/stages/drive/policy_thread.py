"""This module loads and runs a drive's policies in one thread, so that the control loop never waits."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from embodia.checkpoints.loading import PolicyCache
from embodia.embodiment import Observation, Situation
from embodia.errors import Unfinished
from embodia.policies import chunks
from embodia.policies.remote import ServerFault
from embodia.policies.remote.client import RemotePolicy, ServedPolicy
from embodia.realtime.controller import Controller
from embodia.realtime.executor import Request
from embodia.realtime.warm_up import warm_up
from embodia.stages.drive.pairing import Pairing
from embodia.stages.drive.settings import DriveSettings

# This starts a policy afresh. Its argument gives the instruction, each time that the policy is asked.
type NewController = Callable[[Callable[[], str]], Controller[Observation]]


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
        act = partial(chunks.whole_chunks, policy, paired.robot)
        if self._warm != (index, task):
            try:
                warm_up(act, Situation(task, [observation] * (past + 1), seed, step=0))
            except ServerFault as fault:
                raise Unfinished(f"{fault} Start the server again, and repeat the command.") from fault
            self._warm = (index, task)
        timeout = self._settings.timeout
        if isinstance(policy, RemotePolicy):
            policy.timeout = timeout  # only a server's first answers may wait for its compiler

        def new_controller(instruction: Callable[[], str]) -> Controller[Observation]:
            def ask(history: Sequence[Observation], request: Request) -> Future[np.ndarray]:
                situation = Situation(instruction(), history, seed, **request._asdict())
                return self._thread.submit(lambda: act([situation])[0])

            return Controller(ask, self._limits[index], past, chunks.executed_length(policy), timeout)

        return new_controller
