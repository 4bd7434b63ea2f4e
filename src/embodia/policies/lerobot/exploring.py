"""This module implements the `Explores` protocol for those of LeRobot's policies that sample by flow.

Their time grid is even, so the last step alone would barely move an action. The learner therefore repeats the
whole sampler, with gradients. That adds little, because most of the work lies in reading the pictures.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from embodia.embodiment import Situation
from embodia.policies.exploring import Decision, Means, decide
from embodia.policies.hooks import inputs_of
from embodia.policies.lerobot import flow
from embodia.policies.lerobot.policy import LeRobotPolicy
from embodia.policies.lerobot.transform import Sample


class ExploringLeRobot(LeRobotPolicy):
    """This is a flow policy with what reinforcement learning needs. `Explores` describes its methods.

    A decision's inputs are its situation, which also fixes the noise that the sampler starts from.
    """

    @property
    def feature_size(self) -> int:
        return flow.action_head(self.model).in_features

    @torch.no_grad()
    def explore(
        self, robot: int, situations: Sequence[Situation], noise: float
    ) -> tuple[np.ndarray, list[Decision]]:
        chunks = self._sample(self.encode_inputs(situations), self.model.predict_action_chunk)
        means = chunks[:, : self.executed_length].float().cpu().numpy()
        decisions = [decide(given, given, mean, noise) for given, mean in zip(situations, means, strict=True)]
        actions = torch.from_numpy(np.stack([decision.action for decision in decisions]))
        return self._commands(actions.to(self.device)), decisions

    @torch.no_grad()
    def load_trained(self, tensors: Mapping[str, Tensor]) -> None:
        for name in tensors:
            self.model.get_parameter(name).copy_(tensors[name])

    def encode_inputs(self, inputs: Sequence[Situation]) -> list[Sample]:
        return self.encode([self.transform.of_situation(situation) for situation in inputs])

    def means(self, encoded: Sequence[Sample]) -> Means:
        with inputs_of(flow.action_head(self.model)) as hidden_by_step:
            chunks = self._sample(encoded, partial(flow.sample_with_gradients, self.model))
        return Means(chunks[:, : self.executed_length].float(), hidden_by_step[-1].float().mean(1))

    def flops_of_means(self, inputs: Sequence[Situation]) -> float:
        return len(inputs) * self.transform_config.flops
