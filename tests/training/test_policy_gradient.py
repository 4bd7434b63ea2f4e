"""The loss of PPO and GRPO, on a policy whose mean is its only parameter."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

from embodia.embodiment import Situation
from embodia.errors import InputError
from embodia.policies.exploring import Decision, Means, decide
from embodia.training.reinforcement.advantages import Target
from embodia.training.reinforcement.critic import Critic
from embodia.training.reinforcement.gaussian import ChunkNoise
from embodia.training.reinforcement.objective import Reinforcement, Transition
from embodia.training.reinforcement.settings import GRPOSettings, PPOSettings

NOISE = 0.25


class Constant:
    def __init__(self, mean):
        self.mean = nn.Parameter(torch.tensor(mean))

    def parameter_groups(self):
        return [(1, {"mean": self.mean})]

    def encode_inputs(self, inputs):
        return list(inputs)

    encode = encode_inputs

    def means(self, encoded):
        return Means(self.mean.repeat(len(encoded), 1, 1), torch.eye(4)[encoded])

    def loss(self, demonstrations):
        return {"loss": (self.mean.sum() - torch.tensor(demonstrations)).square()}

    def move(self, change):
        self.mean.data += change


class Unsharded:
    def drop_gathered_weights(self):
        pass


def objective_of(policy, critic=None, **keys):
    objective = Reinforcement(PPOSettings(noise=NOISE, **keys), policy, critic)
    objective.start(Unsharded())
    return objective


def decision(action, mean=0.0, inputs=0):
    return Decision(inputs, np.float32([[mean]]), np.float32([[action]]))


def transitions(objective, decisions, targets, demonstration=None):
    assessed, _ = objective.assess(decisions)
    return objective.encode(
        [Transition(*pair, demonstration) for pair in zip(assessed, targets, strict=True)]
    )


def density(mean, action):
    return Normal(mean, NOISE).log_prob(torch.tensor(action)).exp().item()


def test_log_probabilities_and_kl_are_torchs_over_the_executed_rows():
    actions, means, others = torch.randn(3, 4, 3, 5, generator=torch.Generator().manual_seed(0))
    executed = [3, 1, 0, 2]
    noise = ChunkNoise(NOISE, torch.tensor(executed))

    def summed(values):
        return torch.stack([chunk[:rows].sum() for chunk, rows in zip(values, executed, strict=True)])

    normal = Normal(means, NOISE)
    torch.testing.assert_close(noise.log_probability(actions, means), summed(normal.log_prob(actions)))
    torch.testing.assert_close(noise.kl(means, others), summed(kl_divergence(normal, Normal(others, NOISE))))


def test_the_gradient_of_a_quadratic_reward_is_the_expected_one():
    mean = np.float32([[0.5, -0.2]])
    best = np.float32([[0.1, 0.3]])
    policy = Constant(mean)
    objective = objective_of(policy)
    decisions = [decide(Situation("", [], seed, 0), 0, mean, NOISE) for seed in range(4000)]
    rewards = np.array([-np.square(each.action - best).sum() for each in decisions])
    targets = [Target(advantage, 0, 1) for advantage in rewards - rewards.mean()]
    objective.loss(transitions(objective, decisions, targets))["loss"].mean().backward()
    assert -policy.mean.grad.numpy() == pytest.approx(-2 * (mean - best), abs=0.07)


@pytest.mark.parametrize(
    ("action", "advantage", "clipped_at"), [(0.5, 1, 1.2), (0.5, -1, None), (-0.5, 1, None), (-0.5, -1, 0.8)]
)
def test_the_ratio_is_clipped_only_where_it_would_gain(action, advantage, clipped_at):
    policy = Constant([[0.0]])
    objective = objective_of(policy)
    batch = transitions(objective, [decision(action)], [Target(advantage, 0, 1)])
    policy.move(0.1)
    losses = objective.loss(batch)
    losses["loss"].backward()
    ratio = density(0.1, action) / density(0.0, action)
    assert losses["loss"].item() == pytest.approx(-advantage * (clipped_at or ratio), rel=1e-5)
    assert (policy.mean.grad.item() == 0) == bool(clipped_at)
    assert losses["clip_fraction"].item() == 1
    assert losses["kl"].item() == pytest.approx(0.1**2 / (2 * NOISE**2))


def test_episodes_of_older_weights_start_at_a_ratio_of_one_with_a_bounded_importance_weight():
    objective = objective_of(Constant([[0.1]]))
    batch = transitions(objective, [decision(-0.2), decision(0.9)], [Target(1, 0, 1)] * 2)
    losses = objective.loss(batch)
    assert losses["kl"].tolist() == losses["clip_fraction"].tolist() == [0, 0]
    assert losses["loss"].tolist() == pytest.approx([-density(0.1, -0.2) / density(0.0, -0.2), -2])
    assert losses["rollout_kl"].tolist() == pytest.approx([0.08, 0.08])


def test_padding_has_no_loss():
    policy = Constant([[0.0]])
    critic = Critic(4)
    nn.init.ones_(critic.layers[-1].bias)
    objective = objective_of(policy, critic, anchor="policy")
    batch = transitions(objective, [decision(0.3)] * 2, [None, Target(1, 3, steps=0)])
    policy.move(0.2)
    assert not torch.stack(list(objective.loss(batch).values())).any()


def test_the_critic_learns_the_value_of_what_the_policy_saw():
    torch.manual_seed(0)
    critic = Critic(4)
    objective = objective_of(Constant([[0.0]]), critic)
    decisions = [decision(0, inputs=index) for index in range(4)]
    values = [0.1, 0.9, 0.4, 0.6]
    batch = transitions(objective, decisions, [Target(0, value, 1) for value in values])
    assert objective.loss(batch)["value_error"].tolist() == pytest.approx(values)
    optimizer = torch.optim.Adam(critic.parameters())
    for _ in range(60):
        optimizer.zero_grad()
        objective.loss(batch)["loss"].mean().backward()
        optimizer.step()
    assert objective.assess(decisions)[1] == pytest.approx(values, abs=0.05)


def test_the_anchor_is_the_policy_at_the_start_and_not_that_of_the_last_round():
    policy = Constant([[0.0]])
    objective = objective_of(policy, anchor="policy", anchor_weight=0.5)
    policy.move(0.5)
    losses = objective.loss(transitions(objective, [decision(0.5, mean=0.5)], [Target(0, 0, 1)]))
    assert policy.mean.item() == 0.5
    assert (losses["anchor_loss"].item(), losses["loss"].item(), losses["kl"].item()) == (2, 1, 0)


def test_the_anchor_to_demonstrations_adds_their_imitation_loss():
    objective = objective_of(Constant([[0.0]]), anchor="demonstrations", anchor_weight=0.5)
    losses = objective.loss(transitions(objective, [decision(0)], [Target(0, 0, 1)], demonstration=3.0))
    assert (losses["anchor_loss"].item(), losses["loss"].item()) == (9, 4.5)


def test_a_policy_without_the_protocol_is_refused():
    with pytest.raises(InputError, match="Constant lacks some members of the protocol `Explores`"):
        GRPOSettings().build(Constant([[0.0]]))
