"""This module holds the client that `embodia.connect` returns, for a robot's own control loop."""

import copy
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

import numpy as np

from embodia.embodiment import Observation, Situation
from embodia.errors import InputError
from embodia.platform.progress import say
from embodia.policies.profile import Profile
from embodia.policies.remote import Malformed, messages, wire
from embodia.policies.remote.client import TIMEOUT, RemotePolicy, ServedPolicy
from embodia.realtime import motion
from embodia.realtime.controller import Controller
from embodia.realtime.executor import Request
from embodia.realtime.limits import Limits, LimitSettings
from embodia.realtime.watcher import Watcher


class Client:
    """A client gives a robot one action for each control step, while a server computes the next chunk.

    Attributes:
        embodiment: The robot and the rate that the policy expects, or None if the server does not say.
    """

    def __init__(
        self, served: ServedPolicy, task: str, limits: LimitSettings, timeout: float, jpeg: bool
    ) -> None:
        self.embodiment = served.embodiments.get(0)
        self._task = task
        self._timeout = timeout
        self._remote = RemotePolicy(served, jpeg=jpeg)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="policy")
        self._limits: Limits | None = None
        self._watcher: Watcher | None = None
        if self.embodiment:
            profile = served.profile or Profile.unknown(self.embodiment)
            self._limits = Limits(self.embodiment, profile, limits)
            self._watcher = Watcher(self.embodiment, profile)
        elif limits != LimitSettings():
            raise InputError(f"{served.name} does not say which robot it drives, so it takes no limits.")
        self._episode = -1
        self.reset()

    @property
    def fault(self) -> str | None:
        """Why the policy counts as gone, if it does. `act` then holds the robot still until `reset`."""
        return self._controller.fault

    def reset(self, task: str | None = None) -> None:
        """Start a new episode, from wherever the robot stands by then. `task` replaces the instruction."""
        self._task = task or self._task
        self._episode += 1
        self._last = np.empty(0)  # the latest action, once the episode has begun
        self._remote.timeout = TIMEOUT
        served = self._remote.served
        # The robot stands still until the first answer, which may wait for a server's compiler.
        self._controller = Controller[Any](
            self._ask, self._limits, served.past, served.executed_length, timeout=math.inf
        )

    def act(self, observation: Mapping[str, Any]) -> np.ndarray | None:
        """Return the action for this control step, float32 [action_dim], without waiting.

        `observation` has the server's keys, such as "observation/CAMERA" and "observation/state".
        If the policy is late or gone, the action holds the robot still. None means that the caller must.
        """
        if self._controller.has_begun:
            self._controller.timeout = self._timeout
            self._remote.timeout = self._timeout
        if not (self.embodiment and self._watcher):
            return self._controller.act(copy.deepcopy(dict(observation)), self._last)

        seen = self._read(observation)
        for warning in self._watcher.check(seen):
            say(f"warning: {warning}")
        if not self._last.size:
            self._last = motion.measured_pose(self.embodiment, seen.state, self._remote.served.profile)
            if motion.known(self._last) is None and self._episode == 0:
                say(f"warning: {motion.NO_GENTLE_START}")
        action = self._controller.act(seen, self._last)
        if action is None:
            self._last = motion.after_holding(self.embodiment.action, self._last)
            return motion.known(motion.holding(self.embodiment.action, self._last))
        self._last = action
        return motion.known(action.copy())

    def close(self) -> None:
        """Close the connection, once the answer under way has come."""
        with suppress(RuntimeError):  # it is closed already
            self._thread.submit(self._remote.close)
        self._thread.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, observation: Mapping[str, Any]) -> Observation:
        """Check an observation as the server would, and copy it, as a camera may reuse its memory."""
        assert self.embodiment
        try:
            received = wire.unpack(wire.pack({**observation, "prompt": self._task}))
            return messages.situation(received, self.embodiment, past=0, count=0).history[-1]
        except (Malformed, TypeError) as error:
            raise InputError(f"The observation does not fit {self._remote.served.name}: {error}") from error

    def _ask(self, history: Sequence[Any], request: Request) -> Future[np.ndarray]:
        if not self.embodiment:
            return self._thread.submit(self._remote.infer, {"prompt": self._task} | history[-1])
        situation = Situation(self._task, history, seed=self._episode, **request._asdict())
        return self._thread.submit(lambda: self._remote.predict_chunks(0, [situation])[0])
