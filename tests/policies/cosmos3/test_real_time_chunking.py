"""A new chunk follows the one that is playing, by guidance or by training."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from lerobot.configs import RTCAttentionSchedule
from lerobot.policies.rtc.configuration_rtc import RTCConfig
from lerobot.policies.rtc.modeling_rtc import RTCProcessor
from pydantic import ValidationError

import embodia
from embodia.embodiment import Part
from embodia.errors import InputError
from embodia.policies import chunks
from embodia.policies.cosmos3.model import flow, real_time
from embodia.policies.cosmos3.settings import Cosmos3Settings
from tests import robots, support
from tests.policies.cosmos3.acting_policies import CHUNK, policy, situation

POSE = (
    Part(name="place", size=3, meaning="position", unit="m"),
    Part(name="turn", size=3, meaning="rotation", rotation="axis_angle", unit="rad"),
    Part(name="grip", size=1, meaning="gripper", open=0, closed=100),
)
ARM = robots.DROID.model_copy(update={"state": POSE, "action": POSE})
RANGE = {"low": [-2.0] * 10, "high": [3.0] * 10}
RELATIVE = {"rot6d": True, "relative_poses": True, "action_range": RANGE, "state_range": RANGE}
PREVIOUS = np.random.default_rng(0).random((6, 8), np.float32)


def test_the_weights_are_lerobots():
    theirs = RTCProcessor(RTCConfig(prefix_attention_schedule=RTCAttentionSchedule.EXP))
    for overlap in range(13):
        for delay in range(14):
            expected = theirs.get_prefix_weights(delay, overlap, 12)
            np.testing.assert_allclose(real_time.prefix_weights(delay, overlap, 12), expected, atol=1e-6)


@pytest.mark.parametrize(("sigma", "strength"), [(0.5, 2), (0.2, 4.25), (0.95, 5)])
def test_the_error_goes_back_through_the_transposed_jacobian(sigma, strength):
    torch.manual_seed(0)
    matrix = torch.randn(4, 4)
    x, target, weights = torch.rand(3, 4)
    jacobian = torch.eye(4) - sigma * matrix
    expected = matrix @ x - strength * jacobian.T @ (weights * (target - jacobian @ x))
    with torch.no_grad():
        found = real_time.guided_velocity(lambda x: matrix @ x, x, sigma, target, weights)
    torch.testing.assert_close(found, expected)


def test_the_jacobian_is_that_of_the_model_with_its_classifier_free_guidance(models, monkeypatch):
    calls = []
    monkeypatch.setattr(flow, "guided_velocity", lambda *a: calls.append(a) or real_time.guided_velocity(*a))
    policy(models["qwen"], guidance=3).act(0, [situation(1, previous_actions=PREVIOUS, delay=2)])
    velocity, x, sigma, target, weights = calls[-1]
    assert sigma == pytest.approx(0.714, abs=1e-3)

    def error(x):
        return (weights * (target - x + sigma * velocity(x)).square()).sum() / 2

    with torch.no_grad():
        correction = (velocity(x) - real_time.guided_velocity(*calls[-1])) / 2.9  # (25 + 4) / (5 * 2)
        step = 0.01 * correction / correction.norm()
        slope = (error(x - step) - error(x + step)) / 0.02
    assert slope.item() == pytest.approx(correction.norm().item(), rel=0.02)


def test_guidance_moves_nothing_that_is_given_and_no_neighbour_in_the_batch(models):
    acting = policy(models["edge"])
    situations = [situation(1, previous_actions=PREVIOUS, delay=2), situation(2)]
    plain = [replace(one, previous_actions=None) for one in situations]
    guided, unguided = (
        acting.denoise([acting._acting_sample(acting.transforms[0], one) for one in batch])
        for batch in (situations, plain)
    )
    assert not torch.allclose(guided.rows[0], unguided.rows[0], atol=0.01)
    torch.testing.assert_close(guided.rows[1], unguided.rows[1])
    assert torch.equal(guided.rows[:, 0], unguided.rows[:, 0])
    assert torch.equal(guided.video[:, :, 0], unguided.video[:, :, 0])
    assert not guided.rows[:, :, 8:].any()


def test_guidance_brings_gaussian_actions_to_the_previous_chunk_in_the_robots_units(models):
    """Standard normal data have the velocity (2 sigma - 1) / (sigma² + (1 - sigma)²) x."""

    def exact(batch, _):
        [clips] = batch
        sigma = clips.timestep[:, None, None] / 1000
        rows = (2 * sigma - 1) / (sigma**2 + (1 - sigma) ** 2) * clips.rows
        return [(torch.zeros_like(clips.video), rows * clips.row_mask)]

    scaled = {"action_range": {"low": [0.0] * 8, "high": [0.5] * 8}}
    acting = policy(models["qwen"], convention=scaled, sampling_steps=30)
    acting.generator.forward = exact
    free, guided = acting.act(0, [situation(1), situation(1, previous_actions=PREVIOUS, delay=3)])
    assert np.abs(guided[:3] - PREVIOUS[:3]).mean() < 0.1
    assert np.abs(free[:3] - PREVIOUS[:3]).mean() > 0.3
    np.testing.assert_array_equal(guided[6:], free[6:])


@pytest.mark.parametrize(("delay", "overlap", "kept"), [(2, 6, 2), (5, 20, 3), (3, 1, 1), (0, 6, 0)])
def test_a_trained_policy_keeps_the_delayed_actions_whatever_its_conventions(models, delay, overlap, kept):
    previous = np.random.default_rng(0).random((overlap, 7), np.float32)
    acting = policy(models["qwen"], ARM, RELATIVE, max_delay=3, guidance=2)
    [chunk] = acting.act(0, [situation(1, ARM, previous_actions=previous, delay=delay)])
    same = np.isclose(chunk[:overlap], previous[:CHUNK], atol=1e-4).all(axis=1)
    assert same.tolist() == [row < kept for row in range(len(same))]


def test_it_can_be_turned_off_and_an_empty_chunk_changes_nothing(models):
    plain = policy(models["qwen"])
    expected = plain.act(0, [situation(1)])
    off = policy(models["qwen"], max_delay=3, real_time_chunking="none")
    assert np.array_equal(off.act(0, [situation(1, previous_actions=PREVIOUS, delay=2)]), expected)
    assert np.array_equal(plain.act(0, [situation(1, previous_actions=PREVIOUS[:0], delay=2)]), expected)


def test_training_gives_every_delay_and_takes_no_loss_on_the_given_actions(models, droid, tmp_path):
    trained, [windows] = support.unsharded_policy(
        support.job(tmp_path, models["qwen"], [droid], policy__max_delay=2)
    )
    [window] = windows.take([0])
    samples = trained.encode([trained.prepare(0, window, np.random.default_rng(i)) for i in range(12)])
    assert {sample.clean_rows for sample in samples} == {1, 2, 3}  # the state is the first
    is_given = [np.arange(CHUNK + 1)[:, None] < sample.clean_rows for sample in samples]
    other = [replace(s, row_noise=s.row_noise + given) for s, given in zip(samples, is_given, strict=True)]
    assert torch.equal(trained.loss(other)["loss"], trained.loss(samples)["loss"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"max_delay": 16}, "below the chunk's 16"), ({"real_time_chunking": "trained"}, "Choose guided")],
)
def test_settings_that_cannot_work_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        Cosmos3Settings(**keys)


def test_a_program_gets_the_whole_chunk_and_can_pass_the_previous_one(trained):
    loaded = embodia.load_policy(trained)
    [now] = situation(1).history

    def act(**options):
        return loaded.act(now, "fold the towel", seed=0, step=0, **options)

    whole = act(whole_chunk=True)
    assert len(whole) == loaded.chunk_length == 8
    assert np.array_equal(act(), whole[:2])
    assert not np.allclose(act(previous_actions=PREVIOUS.tolist(), delay=2), whole[:2])
    for wrong in (PREVIOUS[:, :7], PREVIOUS * np.nan):
        with pytest.raises(InputError, match="previous_actions"):
            act(previous_actions=wrong)
    with pytest.raises(InputError, match="delay"):
        act(previous_actions=PREVIOUS, delay=-1)


def test_a_policy_of_the_released_protocol_gives_what_it_has():
    class Released:
        def act(self, robot, situations):
            return np.ones((len(situations), 3, 8))

    assert chunks.whole_chunks(Released(), 0, [situation(1)]).shape == (1, 3, 8)
    assert chunks.chunk_length(Released()) is chunks.executed_length(Released()) is None
