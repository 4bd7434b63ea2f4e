import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from embodia.errors import InputError
from embodia.policies.cosmos3.model import unipc
from embodia.policies.cosmos3.settings import Cosmos3Settings
from embodia.policies.cosmos3.transforms.samples import stack
from embodia.policies.exploring import check_improvable
from embodia.policies.protocols import PolicySettings
from embodia.training.reinforcement.advantages import Target
from embodia.training.reinforcement.objective import Transition
from embodia.training.reinforcement.settings import PPOSettings
from tests.policies.cosmos3 import acting_policies

CPU = torch.device("cpu")
SITUATIONS = [acting_policies.situation(seed) for seed in (1, 2)]


def learner(spec):
    policy = spec.build(torch.float32)
    policy.load_for_training(CPU, (), seed=0, compiled=False)
    return policy


@pytest.mark.parametrize(
    "keys",
    [
        {"sampling_steps": 1, "action_only": True},
        {"sampling_steps": 4, "guidance": 3, "lora_rank": 2},
        {"sampling_steps": 3, "guidance": 3, "guide_above": 900, "actions_see_future": False},
        {"sampling_steps": 2, "actions_see_future": False, "action_only": False},
    ],
)
def test_the_mean_is_what_eval_executes_and_the_ratio_starts_at_one(models, keys):
    worker = acting_policies.policy(models["qwen"], execute=3, **keys)
    assert worker.explore(0, SITUATIONS, 0)[0] == pytest.approx(worker.act(0, SITUATIONS), abs=1e-5)

    _, decisions = worker.explore(0, SITUATIONS, 0.2)
    assert decisions[0].action.shape == (3, 8)  # of 8 rows and 64 columns
    policy = learner(worker.spec)
    objective = PPOSettings(noise=0.2).build(policy)
    assessed, _ = objective.assess(pickle.loads(pickle.dumps(decisions)))
    losses = objective.loss(objective.encode([Transition(each, Target(1, 0, 3)) for each in assessed]))
    # With an advantage of 1, the loss is minus the ratio of the learner's probability to the worker's.
    assert losses["loss"].tolist() == pytest.approx([-1, -1], abs=2e-4)
    losses["loss"].sum().backward()
    for _, group in policy.parameter_groups():
        assert any(parameter.grad is not None and parameter.grad.any() for parameter in group.values())


def test_the_noise_is_in_normalised_units_and_follows_the_seed_and_the_step(models):
    convention = {"action_range": {"low": [-5] * 8, "high": [5] * 8}}
    policy = acting_policies.policy(models["qwen"], convention=convention, sampling_steps=2, action_only=True)
    situations = [replace(SITUATIONS[0], seed=seed, step=step) for seed in range(3) for step in range(3)]
    actions, decisions = policy.explore(0, situations, 0.1)
    joint_noise = (actions - policy.act(0, situations))[..., :7]
    assert joint_noise.std() == pytest.approx(5 * 0.1, rel=0.1)
    assert len(np.unique(joint_noise[:, 0, 0].round(3))) == len(situations)
    assert policy.explore(0, situations[4:5], 0.1)[1][0].action == pytest.approx(
        decisions[4].action, abs=1e-5
    )


@pytest.mark.parametrize("steps", [1, 2])  # UniPC's other steps are of second order
def test_without_noise_it_is_lerobots_euler_sampler_on_our_time_grid(models, steps):
    from lerobot.policies.common.flow_matching import euler_integrate

    policy = acting_policies.policy(models["qwen"], sampling_steps=steps, action_only=True)
    samples = [policy._acting_sample(policy.transforms[0], situation) for situation in SITUATIONS]
    path, _ = stack(policy.encode(samples), CPU)
    noisy = path.at(torch.ones(2))

    @torch.no_grad()
    def velocity(rows, time):
        [(_, of_rows)] = policy.generator([replace(noisy, rows=rows, timestep=(1000 * time).floor())])
        return of_rows * (torch.arange(64) < 8)

    grid = torch.tensor([step.sigma for step in unipc.schedule(steps)] + [0])
    expected = euler_integrate(velocity, noisy.rows, time_grid=grid)[:, 1:, :8].numpy()
    means = [decision.mean for decision in policy.explore(0, SITUATIONS, 0.2)[1]]
    assert np.stack(means) == pytest.approx(expected, abs=1e-5)


def test_on_gaussian_data_the_actions_have_its_mean_and_the_noise_adds_to_its_variance(models, monkeypatch):
    mean, deviation, noise = 0.3, 0.2, 0.15

    def exact_velocities(batch, layout=None):
        [clips] = batch
        t = clips.timestep[:, None, None] / 1000
        k = (t - (1 - t) * deviation**2) / ((1 - t) ** 2 * deviation**2 + t**2)
        return [(0 * clips.video, (k * (clips.rows - (1 - t) * mean) - mean) * clips.row_mask)]

    policy = acting_policies.policy(models["qwen"], sampling_steps=200, action_only=True, chunk=64)
    monkeypatch.setattr(policy.generator, "forward", exact_velocities)
    _, decisions = policy.explore(0, [replace(SITUATIONS[0], seed=seed) for seed in range(8)], noise)
    means = np.stack([decision.mean for decision in decisions])
    actions = np.stack([decision.action for decision in decisions])
    assert (means.mean(), means.std()) == pytest.approx((mean, deviation), abs=0.01)
    assert (actions.mean(), actions.std()) == pytest.approx((mean, np.hypot(deviation, noise)), abs=0.01)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_new_weights_from_memory_act_as_the_learner_and_its_checkpoint_do(models, tmp_path, lora_rank):
    worker = acting_policies.policy(models["edge"], sampling_steps=1, lora_rank=lora_rank)
    policy = learner(worker.spec)
    trained = {name: p.data for _, group in policy.parameter_groups() for name, p in group.items()}
    before = worker.act(0, SITUATIONS)
    torch.manual_seed(0)
    for _ in range(2):  # the second update must replace the first
        for tensor in trained.values():
            tensor += 0.03 * torch.randn_like(tensor)
        worker.load_trained(trained)
    after = worker.act(0, SITUATIONS)
    assert np.abs(after - before).max() > 0.01

    _, decisions = worker.explore(0, SITUATIONS, 0.2)
    means = policy.means(policy.encode_inputs([decision.inputs for decision in decisions])).actions
    assert means.detach().numpy() == pytest.approx(np.stack([each.mean for each in decisions]), abs=1e-5)
    save_file(trained, tmp_path / "part.safetensors")
    worker.load_for_acting(CPU, tmp_path, compiled=False)
    assert np.array_equal(worker.act(0, SITUATIONS), after)


def test_the_settings_keep_the_action_heads_and_take_new_ways_to_sample():
    start = Cosmos3Settings(chunk=8, reset_action_heads=True)
    overrides = {"policy": {"type": "cosmos3", "chunk": 8, "sampling_steps": 1}, "policy.lora_rank": 4}
    settings = check_improvable(start, overrides)
    assert (settings.reset_action_heads, settings.sampling_steps, settings.lora_rank) == (False, 1, 4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"policy.chunk": 8}, "cannot change policy.chunk, which comes from the policy that it starts with"),
        ({"policy.reset_action_heads": True}, "cannot change policy.reset_action_heads"),
        ({"policy.sampling_step": 1}, "policy.sampling_steps"),
        ({"policy.execute": 99}, "a chunk has only 16 actions"),
    ],
)
def test_other_changes_of_the_policy_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        check_improvable(Cosmos3Settings(), overrides)


def test_a_plug_in_without_the_protocol_is_refused():
    with pytest.raises(InputError, match="A linear policy cannot be improved by reinforcement learning"):
        check_improvable(PolicySettings(type="linear"))
