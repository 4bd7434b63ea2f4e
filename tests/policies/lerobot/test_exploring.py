import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from embodia.errors import InputError
from embodia.policies import inference
from embodia.policies.exploring import check_improvable
from embodia.policies.lerobot import LeRobotSettings
from embodia.training.reinforcement.advantages import Target
from embodia.training.reinforcement.objective import Transition
from embodia.training.reinforcement.settings import PPOSettings
from tests.policies.lerobot import shrunken

CPU = torch.device("cpu")
STEPS_KEY = {"smolvla": "num_steps", "pi05": "num_inference_steps"}
SITUATIONS = [shrunken.situation(seed) for seed in (1, 2, 3)]


@pytest.mark.parametrize("name", ["act", "diffusion", "groot"])
def test_other_policies_are_refused(name):
    with pytest.raises(InputError, match=f"LeRobot's {name} cannot be improved .* pi05 and smolvla"):
        check_improvable(LeRobotSettings(name=name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvla", "pi05"])
def test_the_mean_is_what_eval_executes_and_an_update_reaches_the_worker(name, data, tmp_path, monkeypatch):
    shrunken.shrink_pi05(monkeypatch.setattr)
    job = shrunken.job(tmp_path / "run", [data], name, getattr(shrunken, name)(tmp_path))
    spec = inference.with_values(job.spec, {"policy.config.n_action_steps": 2})
    worker = spec.build(torch.float32)
    worker.load_for_acting(CPU, None, compiled=False)
    worker.model.float()  # in bfloat16 it would round otherwise than the learner
    assert np.array_equal(worker.explore(0, SITUATIONS, 0)[0], worker.act(0, SITUATIONS))

    policy = spec.build(torch.float32)
    objective = PPOSettings(noise=0.2).build(policy)
    objective.units()
    policy.load_for_training(CPU, (), seed=0, compiled=False)
    _, decisions = worker.explore(0, SITUATIONS, 0.2)
    assert decisions[0].action.shape == (2, 8)  # of 4 rows and 32 columns
    assessed, _ = objective.assess(decisions[::-1])
    losses = objective.loss(objective.encode([Transition(each, Target(1, 0, 2)) for each in assessed]))
    # With an advantage of 1, the loss is minus the ratio of the learner's probability to the worker's.
    assert losses["loss"].tolist() == pytest.approx([-1] * 3, abs=2e-4)

    losses["loss"].sum().backward()
    trained = {key: parameter for _, group in policy.parameter_groups() for key, parameter in group.items()}
    torch.optim.Adam(trained.values(), lr=1e-5).step()
    worker.load_trained({key: parameter.detach() for key, parameter in trained.items()})
    _, later = worker.explore(0, SITUATIONS, 0.2)
    distances = [
        sum(np.square(drawn.action - each.mean).sum() for drawn, each in zip(decisions, made, strict=True))
        for made in (decisions, later)
    ]
    assert distances[1] < distances[0]

    with FlopCounterMode(display=False) as counter:
        worker.act(0, SITUATIONS[:1])
    costs = [
        settings.decision_cost(spec, shrunken.ROBOT, torch.float32, compiled=False)
        for settings in (spec.kind, check_improvable(spec.kind, {f"policy.config.{STEPS_KEY[name]}": 10}))
    ]
    assert costs[0].acting_flops == pytest.approx(counter.get_total_flops(), rel=0.2)
    assert costs[1].sample.outside_blocks > costs[0].sample.outside_blocks
    assert (costs[0].steps, costs[0].feature_size) == (2, policy.feature_size)
