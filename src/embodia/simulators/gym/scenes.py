"""This module runs a block of episodes in Gymnasium environments, as a card describes them."""

from collections.abc import Sequence

import numpy as np

from embodia.datasets.card import Card
from embodia.datasets.episode import ACTION
from embodia.embodiment import Observation
from embodia.simulators.gym.environment import SUCCESS, Environment
from embodia.simulators.protocols import Status


class GymScenes:
    """These scenes have an environment each, which has just been reset."""

    def __init__(self, environments: Sequence[Environment], card: Card, instructions: Sequence[str]) -> None:
        self.instructions = instructions
        self._environments = environments
        self._card = card
        # A card may list the action's parts in another order than the environment's.
        self._action_order = np.argsort(environments[0].columns(card)[ACTION][0])

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        return [self._environments[episode].observe(self._card) for episode in episodes]

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        return [
            self._environments[episode].step(action[self._action_order], success_stream(self._card))
            for episode, action in zip(episodes, actions, strict=True)
        ]


def success_stream(card: Card) -> str:
    """Return the name of the stream that is above zero while the task is solved."""
    return card.success.source if card.success else SUCCESS
