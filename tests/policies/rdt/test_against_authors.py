"""RDT gives the numbers that its authors' code gave. formula.py says where they come from."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import embodia
from embodia.policies.base_model import BaseModelRef
from embodia.policies.rdt import RdtSettings, weights
from embodia.policies.rdt.architecture import FILES, Architecture
from embodia.policies.rdt.diffusion import Diffusion
from embodia.policies.rdt.model import Conditions, Rdt
from embodia.policies.torch_toolkit import compile_options
from tests.policies.rdt import formula, published
from tests.policies.rdt.published import EXPECTED

BATCH = {name: torch.from_numpy(values) for name, values in formula.batch().items()}
GIVEN = Conditions(*(BATCH[name] for name in Conditions._fields))


@pytest.fixture
def loaded(theirs):
    arch = Architecture.read(theirs, "theirs")
    network = Rdt(arch)
    network.load_state_dict(weights.read(BaseModelRef.find(str(theirs), FILES), arch))
    return network, arch.noise_scheduler


def loss_of(network, schedule):
    return Diffusion(schedule).loss(network, GIVEN, BATCH["actions"], BATCH["noise"], BATCH["levels"]).mean()


def test_the_loss_and_every_gradient_match(loaded):
    network, schedule = loaded
    loss = loss_of(network, schedule)
    loss.backward()
    assert loss.item() == pytest.approx(EXPECTED["loss"], rel=1e-5)
    for name, parameter in network.named_parameters():
        norm, product = EXPECTED["tensors"][name]["gradient"]
        assert formula.summary(name, parameter.grad.numpy()) == pytest.approx(
            [norm, product], abs=1e-4 * norm
        )


def test_the_loss_of_a_model_that_predicts_noise_matches(loaded):
    network, schedule = loaded
    loss = loss_of(network, schedule.model_copy(update={"prediction_type": "epsilon"}))
    assert loss.item() == pytest.approx(EXPECTED["loss_of_noise"], rel=1e-5)


@pytest.mark.parametrize("cached", [False, True])
def test_sampled_actions_match(loaded, cached):
    network, schedule = loaded
    actions = Diffusion(schedule).sample(network, GIVEN, BATCH["noise"], 5, cached)
    is_filled = GIVEN.slot_mask[:, None].expand_as(actions) > 0
    np.testing.assert_allclose(actions[is_filled], EXPECTED["actions"], atol=1e-4)
    assert not actions[~is_filled].any()


def policy_for(folder, robot, dtype=torch.float32, compiled=False):
    policy = RdtSettings().describe_pretrained(folder, robot).build(dtype)
    policy.load_for_acting(torch.device("cpu"), None, compiled)
    return policy


def test_their_robot_gets_the_same_commands_from_pictures_and_words(theirs):
    """Their `step` for ALOHA, in an episode and at its first step. The commands are 14 times the slots."""
    policy = policy_for(theirs, published.aloha())
    actions = policy.act(0, [published.situation(0), published.situation(1)])
    np.testing.assert_allclose(actions, EXPECTED["robot"][:2], atol=1e-4, rtol=1e-4)

    # A client that sends no history gets a blank earlier picture too, and not a robot that stands still.
    later = replace(published.situation(0), history=published.situation(0).history[-1:] * 2)
    sight = policy._acting_sample(policy.adapters[0], later).sight
    assert sight.shown.tolist() == [[False] * 3, [True] * 3]


@pytest.mark.slow
def test_it_acts_compiled_and_in_bfloat16_as_on_a_gpu(theirs, monkeypatch):
    monkeypatch.setattr(
        "embodia.policies.rdt.policy.compile_options", partial(compile_options, backend="aot_eager")
    )
    policy = policy_for(theirs, published.aloha(), torch.bfloat16, compiled=True)
    for indices in ([0], [0, 1]):
        actions = policy.act(0, [published.situation(index) for index in indices])
        expected = np.array(EXPECTED["robot"])[indices]
        assert np.abs(actions - expected).mean() < 0.03 * np.abs(expected).mean()


def test_missing_cameras_are_blank_as_theirs_are(theirs):
    actions = policy_for(theirs, published.aloha(["cam_right_wrist"])).act(0, [published.situation(2)])
    np.testing.assert_allclose(actions[0], EXPECTED["robot"][2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("recipe", ["rdt-1b", "rdt-170m"])
def test_the_published_sizes_are_planned_without_a_download(recipe, monkeypatch):
    monkeypatch.setattr("embodia.platform.storage.hub.download", None)
    plan = embodia.plan(recipe)
    assert plan["fits"]
    assert plan["total_parameters"] == plan["trainable_parameters"] == EXPECTED["parameters"][recipe]
