"""RDT goes through training, export and serving."""

import json
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from torch.utils.flop_counter import FlopCounterMode

import embodia
from embodia.checkpoints.resolve import resolve
from embodia.datasets import subtasks
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import split
from embodia.errors import InputError
from embodia.policies.rdt import RdtSettings, cost, text, tiny
from embodia.policies.rdt.architecture import PUBLISHED
from embodia.policies.rdt.model import Conditions, Rdt
from embodia.training.held_out import situation_at
from tests import robots, support
from tests.policies.rdt import formula, published


@pytest.fixture(scope="module")
def job(one_rank, theirs, droid, libero, tmp_path_factory):
    """A run on two robots, of which one has no state."""
    job = published.job(tmp_path_factory.mktemp("run"), theirs, [droid, libero])
    support.train(job)
    return job


def windows_of(job):
    return split(Dataset(job.data[0]), job.recipe.data, job.recipe.policy.window)[0]


@pytest.fixture
def loads(monkeypatch, tmp_path):
    """A list that grows when T5 is loaded. No features are on disk yet."""
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "home"))
    load, counted = text.TextFeatures._load_encoder, []
    monkeypatch.setattr(text.TextFeatures, "_load_encoder", lambda self: counted.append(1) or load(self))
    return counted


def test_an_export_has_the_authors_form_and_acts_as_its_checkpoint(job, theirs, tmp_path):
    out = tmp_path / "export"
    assert embodia.export(job.run, out)["to"] == "rdt"
    assert json.loads((out / "config.json").read_text()) == published.EXPECTED["config"]
    before, after = (torch.load(folder / "pytorch_model.bin", weights_only=True) for folder in (theirs, out))
    assert {name: value.shape for name, value in after.items()} == {n: v.shape for n, v in before.items()}
    for name, value in after.items():
        assert 0 < (value - before[name]).abs().max() < 0.003, name  # two steps of Adam at 0.001

    situations = [situation_at(window) for window in windows_of(job).spread(2)]
    [checkpoint], [exported] = resolve(str(job.run)), resolve(str(out))
    actions = published.acting(checkpoint).act(0, situations)
    assert actions.shape == (2, 3, 8)
    assert np.array_equal(published.acting(exported).act(0, situations), actions)
    np.testing.assert_allclose(published.acting(exported).act(0, situations[1:])[0], actions[1], atol=1e-5)
    [quicker] = resolve(str(out), overrides={"policy.sampling_steps": 1, "policy.execute": 4})
    assert not np.allclose(published.acting(quicker).act(0, situations)[:, :3], actions, atol=1e-3)

    # A second run starts from the trained tensors.
    policy, _ = support.unsharded_policy(published.job(tmp_path / "on", job.run, job.data[:1]))
    assert torch.equal(policy.network.model.x_pos_embed, after["model.x_pos_embed"][0])


def test_keys_for_another_trainers_model_are_not_ignored_in_silence(job, theirs, tmp_path, capsys):
    embodia.export(job.run, tmp_path / "export")
    keys = {"policy.action_slots.gripper": 103}
    for ours in (job.run, tmp_path / "export"):
        resolve(str(ours), overrides=keys)
        assert f"--set policy.action_slots.gripper has no effect on {ours}," in capsys.readouterr().err
    resolve(str(theirs), card="droid", overrides=keys)
    assert "no effect" not in capsys.readouterr().err


def test_openpis_client_gets_actions_for_a_new_instruction(job):
    stop = threading.Event()
    request = {f"observation/{one.name}": np.full((54, 96, 3), 99, np.uint8) for one in robots.DROID.cameras}
    request |= {"observation/state": np.full(8, 0.5, np.float32), "prompt": "close the towel"}
    answers = []

    def ask(summary):
        stop.set()
        answers.append(WebsocketClientPolicy(summary["address"]).infer(request)["actions"])

    embodia.serve(job.run, port=0, embodiment="droid", ready=ask, stop=stop)
    assert answers[0].shape == (3, 8) and np.isfinite(answers[0]).all()


def test_each_instruction_is_encoded_once_and_the_encoder_is_let_go(job, loads, tmp_path):
    policy, [windows, _] = support.unsharded_policy(job)
    stored = sorted((tmp_path / "home/cache/text").glob("*/*.safetensors"))
    assert (len(loads), policy.text._encoder, len(stored)) == (1, None, len(robots.TASKS) + 1)
    situation = situation_at(windows.spread(1)[0])
    acting = published.acting(resolve(str(job.run))[0])
    for again in (support.unsharded_policy(job)[0], acting):
        again.act(0, [situation])
    assert len(loads) == 1

    for task in ("fold", "close", "fold"):  # for new instructions it loads once more, and stays
        acting.act(0, [replace(situation, task=task)])
    assert len(loads) == 2
    with pytest.raises(InputError, match="has 41 tokens, and the model takes 40"):
        acting.act(0, [replace(situation, task="fold " * 40)])

    expected = [policy.text(task) for task in robots.TASKS]
    for file in stored:
        file.write_bytes(b"damaged")
    policy, _ = support.unsharded_policy(job)
    torch.testing.assert_close([policy.text(task) for task in robots.TASKS], expected)
    assert policy.text._encoder is None


def test_subtasks_and_wordings_are_encoded_ahead_too(theirs, loads, tmp_path):
    episode = robots.episode(robots.LIBERO, 24, (32, 32), "fold | fold the towel", np.random.default_rng(0))
    labelled = replace(episode, subtasks=subtasks.from_rows(["close the"] * 24, "expert"))
    data = robots.write(tmp_path / "data", robots.LIBERO, [labelled])
    keys = {"data__subtasks": 0.5, "data__held_out": 0, "policy__condition_dropout": 0}
    policy, [windows] = support.unsharded_policy(published.job(tmp_path / "run", theirs, [data], **keys))
    samples = [policy.prepare(0, one, np.random.default_rng(one.frame)) for one in windows.spread(24)]
    assert {len(sample.text) for sample in samples} == {2, 3, 4}  # the words, and the end
    assert len(loads) == 1


def test_training_hides_each_condition_apart_at_the_recipes_rate(job):
    policy, [windows, _] = support.unsharded_policy(job)
    first, later = windows.take([0, 5])
    samples = [policy.prepare(0, later, np.random.default_rng(seed)) for seed in range(300)]
    mean = Dataset(job.data[0]).rows["observation.state"].mean(axis=0)
    hidden = np.array(
        [
            [
                len(sample.text) == 1,
                sample.rate == 0,
                np.allclose(sample.state[[*range(7), 10]], [*mean[:7], 1 - mean[7]], atol=1e-5),
                not sample.slot_mask.any(),
                *~sample.sight.shown[:, :2].ravel(),
            ]
            for sample in samples
        ]
    )
    np.testing.assert_allclose(hidden.mean(axis=0), 0.3, atol=0.09)
    np.testing.assert_allclose(np.corrcoef(hidden.T), np.eye(8), atol=0.25)
    assert {sample.rate for sample in samples} == {0, 15}
    noise = np.array([sample.state[:7] - later.states[-1, :7] for sample in samples])[~hidden[:, 2]]
    deviation = Dataset(job.data[0]).rows["observation.state"].std(axis=0)[:7]
    np.testing.assert_allclose(noise.std(axis=0), deviation / 100, rtol=0.2)  # 40 dB
    assert not any(policy.prepare(0, first, np.random.default_rng(n)).sight.shown[0].any() for n in range(9))


def test_training_sees_what_acting_sees_and_augments_no_padding(job, theirs, tmp_path):
    keys = {"policy__condition_dropout": 0, "policy__state_noise_db": None, "policy__augment": False}
    policy, [windows] = support.unsharded_policy(published.job(tmp_path, theirs, job.data[:1], **keys))
    for window in windows.take([0, 5]):
        acting = policy._acting_sample(policy.adapters[0], situation_at(window))
        training = policy.prepare(0, window, np.random.default_rng(0))
        torch.testing.assert_close(*(policy._conditions(policy.encode([one])) for one in (training, acting)))
        through = policy.through_adapter(0, situation_at(window), window.actions)
        np.testing.assert_allclose(through, window.actions[:3], atol=1e-6)

    augmenting, _ = support.unsharded_policy(job)
    sight = augmenting.prepare(0, window, np.random.default_rng(0)).sight
    plain, changed = (
        augmenting.vision._on_device(one)[0] for one in (replace(sight, augmentation=None), sight)
    )
    assert (plain != changed).any(dim=3).any(dim=1)[0].tolist() == [False] * 7 + [True] * 16 + [False] * 7


def test_the_plans_operations_and_activations_are_those_that_torch_counts():
    arch = PUBLISHED["robotics-diffusion-transformer/rdt-170m"]
    tokens = cost.TYPICAL_TEXT_TOKENS
    with torch.device("meta"):
        network = Rdt(arch)
        slots = torch.ones(1, 128)
        given = Conditions(
            torch.ones(1, tokens, 4096),
            torch.ones(1, tokens) > 0,
            torch.ones(1, 4374, 1152),
            slots,
            slots,
            slots[:, 0],
        )
        with FlopCounterMode(display=False) as counter:
            network(given, torch.ones(1, 64, 128), torch.ones(1)).sum().backward()
    assert cost.training_flops(arch, tokens) == pytest.approx(counter.get_total_flops(), rel=0.03)

    # A real pair of blocks, narrower, shows what the fused attention keeps.
    narrow = arch.model_copy(
        update={"rdt": arch.rdt.model_copy(update={"hidden_size": 128, "num_heads": 2, "depth": 2})}
    )
    blocks = Rdt(narrow).model.blocks
    x, *conditions = (torch.ones(1, length, 128, requires_grad=True) for length in (67, tokens, 4374))
    shared = {tensor.data_ptr() for tensor in (*blocks.parameters(), *conditions)}
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        for block, condition in zip(blocks, conditions, strict=True):
            x = block(x, condition, None, None)
    measured = sum(storage.nbytes() for place, storage in kept.items() if place not in shared) / 2
    vision = type("Vision", (), formula.SIGLIP)
    assert cost.sample_cost(narrow, vision, 3, 0, torch.float32).kept == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
def test_encoders_that_a_recipe_names_go_with_the_policy(one_rank, theirs, droid, tmp_path):
    bare = shutil.copytree(theirs, tmp_path / "bare", ignore=shutil.ignore_patterns("*_encoder"))
    named = {f"policy__{key}": str(theirs / key) for key in ("text_encoder", "vision_encoder")}
    run = support.train(published.job(tmp_path / "run", bare, [droid], steps=1, data__held_out=0, **named))
    embodia.export(run, tmp_path / "export")
    assert not (tmp_path / "export/text_encoder").exists()
    for start in (run, tmp_path / "export"):
        settings = published.job(tmp_path / "on", start, [droid]).spec.kind
        assert settings.text_encoder.location == str(theirs / "text_encoder")
        assert settings.vision_encoder.location == str(theirs / "vision_encoder")


def test_the_tiny_model_is_made_for_its_data(one_rank, droid, tmp_path):
    jobs = [published.job(tmp_path / name, "tiny", [droid], steps=1) for name in "ab"]
    assert jobs[0].spec.base.fingerprint == jobs[1].spec.base.fingerprint
    assert jobs[0].recipe.workload("tiny", [windows_of(jobs[0])]).samples == jobs[0].workload.samples
    policy, _ = support.unsharded_policy(jobs[0])
    assert policy.arch.grid == (2, 2, 64)
    # The authors' code divides by the number of axes that are longer than 1 and not negative.
    single = tiny.architecture(RdtSettings(history=1), [])
    assert max(single.img_pos_embed_config[0][1]) > 1
    assert len(policy.text("fold the towel")) == 4
    assert not torch.equal(policy.text("fold the towel"), policy.text("fold the drawer"))
