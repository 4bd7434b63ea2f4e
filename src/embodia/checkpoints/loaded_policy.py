"""This module holds the policy that `embodia.load_policy` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from embodia.checkpoints.loading import PolicyCache
from embodia.checkpoints.policy_ref import PolicyRef, StoredPolicy
from embodia.embodiment import Observation
from embodia.errors import InputError
from embodia.policies import chunks
from embodia.policies.remote import Malformed, messages, wire


class LoadedPolicy:
    """A loaded policy drives one robot from this process. It checks observations as `embodia serve` does.

    Attributes:
        name: What messages and reports call the policy, such as its checkpoint's path.
        step: The optimizer step of its checkpoint, or None for a policy from elsewhere.
        embodiment: The robot that it drives, with the meaning and the units of its state and action.
        chunk_length: How many actions it predicts at once, or None if it does not say.
    """

    def __init__(self, policy: PolicyRef, compile: bool | None = None) -> None:
        self.name = policy.name
        self.step = policy.step
        if isinstance(policy, StoredPolicy):
            self._robot, self.embodiment = policy.only_robot()
        else:
            [(self._robot, self.embodiment)] = policy.embodiments.items()
        self._past = policy.past
        self._cache = PolicyCache(compile=compile)
        self._policy = self._cache.load(policy)
        self._calls = 0
        self.chunk_length = chunks.chunk_length(self._policy)

    def act(
        self,
        observation: Observation | Mapping[str, Any],
        task: str | None = None,
        *,
        history: Sequence[Observation | Mapping[str, Any]] = (),
        seed: int | None = None,
        step: int | None = None,
        whole_chunk: bool = False,
        previous_actions: Any = None,
        delay: int = 0,
    ) -> np.ndarray:
        """Return the actions to execute next, float32 [steps, action_dim], in the robot's units.

        `observation` is an `Observation`, or a dictionary with the keys that a client sends to the server:
        "observation/CAMERA" (RGB uint8 [height, width, 3]), "observation/state", and "prompt" in place of
        `task`. A policy that looks back takes the preceding steps' observations as `history`, oldest first.
        `seed` and `step` fix the sampling noise. By default it differs from call to call.

        `whole_chunk` returns every predicted action, and not only the first few. For real-time chunking,
        `previous_actions` is the chunk that is playing, from the present step on, and `delay` is how many of
        its actions the robot will execute before it has the answer.
        """
        message = _as_message(observation)
        options = {"prompt": task, "seed": seed, "step": step}
        if previous_actions is not None:
            options |= _as_message({messages.PREVIOUS_ACTIONS: previous_actions, "delay": delay})
        message |= {key: value for key, value in options.items() if value is not None}
        if "prompt" not in message:
            raise InputError('The policy needs an instruction, as in act(observation, "Fold the towel").')
        if history:
            message["history"] = [_as_message(earlier) for earlier in history]
        try:
            received = wire.unpack(wire.pack(message))  # the checks take arrays as a server gets them
            situation = messages.situation(received, self.embodiment, self._past, self._calls)
        except (Malformed, TypeError) as error:
            raise InputError(f"The observation does not fit {self.name}: {error}") from error
        self._calls += 1
        if whole_chunk:
            return chunks.whole_chunks(self._policy, self._robot, [situation])[0]
        return self._policy.act(self._robot, [situation])[0]

    def close(self) -> None:
        """Close the connection to a server. A model's memory is freed with this object."""
        self._cache.close()

    def __repr__(self) -> str:
        return f"<policy {self.name} for {self.embodiment.robot}>"


def _as_message(observation: Observation | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(observation, Observation):
        pictures = {f"observation/{camera}": picture for camera, picture in observation.pictures.items()}
        observation = pictures | {messages.STATE: observation.state}
    # A notebook may well hold a tensor or a PIL image.
    return {key: np.asarray(value) if _is_array_like(value) else value for key, value in observation.items()}


def _is_array_like(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__array_interface__")
