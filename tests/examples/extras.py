"""These plug-ins use the optional parts of the protocols, which the examples leave out."""

import numpy as np
import torch
from mlp_policy import MlpSettings
from torch import nn

from embodia.embodiment import Observation, Situation
from embodia.policies import ChunkPrediction, Unit, WorldModel
from embodia.training import ObjectiveSettings


class Brightening(WorldModel):
    """Each predicted frame is 50 levels brighter than the one before it."""

    modes, cameras, view_size, reads_state = ("policy", "forward_dynamics"), ("top",), (16, 16), True

    def __init__(self, chunk):
        self.chunk = chunk

    def predict(self, policy, mode, requests):
        situations = [Situation(one.task, [Observation({}, one.state)], 0, 0) for one in requests]
        return [
            ChunkPrediction(
                np.stack([one.frames[0] // 8 + 50 * (step + 1) for step in range(self.chunk)]), actions
            )
            for one, actions in zip(requests, policy.act(0, situations), strict=True)
        ]


class DreamingSettings(MlpSettings):
    type: str = "dreaming"

    def world_model(self, spec, robot):
        return Brightening(self.chunk)


class WithCritic:
    """Beside imitation, a critic learns the sum of the state's values."""

    def __init__(self, policy):
        self.policy, self.critic = policy, nn.Linear(4, 1)

    def units(self):
        return [*self.policy.units(), Unit(self.critic, [], trains=True, in_full_precision=[self.critic])]

    def loss(self, encoded):
        states = torch.stack([state for state, _ in encoded])
        value = (self.critic(states)[:, 0] - states.sum(dim=1)).square()
        return {"loss": self.policy.loss(encoded)["loss"] + value, "value_loss": value}


class CriticSettings(ObjectiveSettings):
    def build(self, policy):
        return WithCritic(policy)
