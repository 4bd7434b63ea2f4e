"""This module presents a Gymnasium environment as streams, among which a card chooses.

The streams have the names of a LeRobot data set's features, so one card describes both an environment and
the data sets that LeRobot makes of it.
"""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from embodia.datasets import pictures
from embodia.datasets.card import Card
from embodia.datasets.episode import ACTION, IMAGES, STATE
from embodia.embodiment import Observation
from embodia.simulators.protocols import Status

IMAGE = "observation.image"  # the only picture of an observation, or else what the environment renders
SUCCESS = "next.success"

_OBSERVATION = "observation."
_RENAMED = {"pixels": IMAGE, "agent_pos": STATE}
_NUMERIC_KINDS = "biuf"  # NumPy's codes for booleans, integers, unsigned integers and floats
_CHANNELS = 3


class Environment:
    """An environment runs one episode at a time, and keeps the streams of its latest step.

    Attributes:
        env: The Gymnasium environment.
        step_limit: The steps after which an episode is truncated, or None if that is left to `env`.
        numbers: The observation's numeric streams, each [width].
        pictures: The observation's pictures, each uint8 [height, width, 3].
        outcome: The streams that tell how the latest step went, each [width]. It is empty after a reset.
    """

    def __init__(self, env: Any, step_limit: int | None = None) -> None:
        self.env = env
        self.step_limit = step_limit or self.attribute("_max_episode_steps")
        self.numbers: dict[str, np.ndarray] = {}
        self.pictures: dict[str, np.ndarray] = {}
        self.outcome: dict[str, np.ndarray] = {}
        self._steps = 0

    def attribute(self, name: str) -> Any:
        """Return an attribute of the environment or of one of its wrappers, or None if none has it."""
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None

    @property
    def action_width(self) -> int:
        """The number of values in an action."""
        return int(np.prod(self.env.action_space.shape))

    @property
    def cameras(self) -> list[str]:
        """The names of the streams of pictures."""
        return list(self.pictures) or ([IMAGE] if self.env.render_mode == "rgb_array" else [])

    def reset(self, seed: int) -> None:
        """Start the episode of `seed`."""
        # Many environments draw their scene from the global generators, which Gymnasium does not seed.
        random.seed(seed)
        np.random.seed(seed % 2**32)
        observation, _ = self.env.reset(seed=seed)
        self._keep(observation)
        self.outcome = {}
        self._steps = 0

    def step(self, action: np.ndarray, success_stream: str = SUCCESS) -> Status:
        """Take an action, [action_width]. It is not clipped, as some environments declare wrong bounds."""
        space = self.env.action_space
        observation, reward, terminated, truncated, info = self.env.step(
            action.astype(space.dtype).reshape(space.shape)
        )
        self._keep(observation)
        self._steps += 1
        truncated = bool(truncated) or self._steps == self.step_limit
        ending = {"reward": reward, "terminated": terminated, "truncated": truncated}
        ending["success"] = info.get("is_success", info.get("success"))
        self.outcome = {name: values.ravel() for name, values in _arrays({"next": ending, "info": info})}
        success = (self.numbers | self.outcome).get(success_stream)
        return Status(
            success=success is not None and bool(success[0] > 0),
            over=bool(terminated) or truncated,
            reward=float(self.outcome["next.reward"][0]),
            truncated=truncated and not terminated,
        )

    def observe(self, card: Card) -> Observation:
        """Return the card's pictures and state. Only here is anything rendered that is not observed."""
        seen = {}
        for camera in card.cameras:
            picture = self.pictures[camera.source] if self.pictures else np.asarray(self.env.render())
            # The copy also keeps an environment that reuses its buffers from changing the policy's history.
            seen[camera.name] = np.array(pictures.treat(picture, card.treatment(camera)), order="C")
        state = self.columns(card).get(STATE)
        return Observation(seen, np.zeros(0, np.float32) if state is None else state[0])

    def columns(self, card: Card) -> dict[str, np.ndarray]:
        """Return one row of the card's vectors. That of the action holds each column's place in `env`'s."""
        numbers = self.numbers | {ACTION: np.arange(self.action_width)}
        return card.columns({name: values[None] for name, values in numbers.items()})

    def _keep(self, observation: Any) -> None:
        if not isinstance(observation, Mapping | tuple):
            observation = {"pixels" if _is_picture(np.asarray(observation)) else "agent_pos": observation}
        self.numbers = {}
        self.pictures = {}
        for key, values in _arrays(observation):
            if _is_picture(values):
                channels_last = values if values.shape[-1] == _CHANNELS else np.moveaxis(values, 0, -1)
                self.pictures[_stream_name(key)] = channels_last
            else:
                self.numbers[_stream_name(key)] = values.flatten()


def _arrays(nested: Any, *keys: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the numbers in nested dictionaries and tuples, each array with its dotted key."""
    if isinstance(nested, tuple):
        nested = dict(enumerate(nested))
    if isinstance(nested, Mapping):
        for key, value in nested.items():
            yield from _arrays(value, *keys, str(key))
        return
    try:
        values = np.asarray(nested)
    except (TypeError, ValueError):  # an `info` may hold anything, such as a ragged list
        return
    if values.dtype.kind in _NUMERIC_KINDS and values.size:
        yield ".".join(keys), values


def _is_picture(values: np.ndarray) -> bool:
    return values.dtype == np.uint8 and values.ndim == 3 and _CHANNELS in (values.shape[0], values.shape[-1])


def _stream_name(key: str) -> str:
    """Return LeRobot's name for a key of an observation."""
    if key.startswith("pixels."):
        return IMAGES + key.removeprefix("pixels.")
    return _RENAMED.get(key, _OBSERVATION + key.removeprefix(_OBSERVATION))
