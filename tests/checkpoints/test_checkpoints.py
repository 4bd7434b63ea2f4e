import json
import shutil

import numpy as np
import pytest
import torch

from embodia import checkpoints
from embodia.errors import InputError
from embodia.platform import devices
from embodia.training.held_out import situation_at
from tests import support


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


def test_it_is_safetensors_and_json_under_diffusers_names(trained, models):
    assert [path.name for path in sorted((trained / "checkpoints").iterdir())] == [
        "step-00000002",
        "step-00000004",
    ]
    assert {file.suffix for file in (trained / "checkpoints").rglob("*.*")} == {".json", ".safetensors"}
    base = support.tensors(models["qwen"] / "transformer")
    saved = support.tensors(trained / "checkpoints/step-00000004/policy/weights")
    assert len(saved) == 3 * 11 + 14
    assert all(tensor.shape == base[name].shape for name, tensor in saved.items())


def test_a_killed_run_goes_on_to_the_same_losses(run, trained, models, droid):
    (run / "checkpoints/step-00000004").rename(run / ".checkpoint.partial")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    support.train(support.job(run, models["qwen"], [droid], steps=4, save_every=2))
    assert support.metrics(run, "step") == [1, 2, 3, 4]
    np.testing.assert_allclose(support.metrics(run), support.metrics(trained), atol=1e-5)


def test_only_old_resume_parts_are_pruned(run, models, droid):
    support.train(support.job(run, models["qwen"], [droid], steps=5, save_every=2))
    assert [(c.step, c.can_resume, c.trained.exists()) for c in checkpoints.of_run(run)] == [
        (2, False, True),
        (4, True, True),
        (5, True, True),
    ]


def test_one_flipped_bit_is_noticed(run):
    checkpoint = checkpoints.find(run)[-1]
    for part, check in (("policy/ema", checkpoint.verify), ("resume", checkpoint.resume_files)):
        flip_a_byte(next((checkpoint.path / part).glob("*.safetensors")))
        with pytest.raises(InputError, match=f"{part}.*checksum"):
            check()


def test_a_newer_format_is_refused(run):
    manifest = run / "checkpoints/step-00000004/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        checkpoints.find(run)


def test_a_run_with_its_own_base_model_can_be_moved_but_the_base_cannot_change(one_rank, libero, tmp_path):
    job = support.job(tmp_path / "here", "tiny", [libero], steps=1)
    situations = [situation_at(window) for window in support.unsharded_policy(job)[1][0].spread(2)]
    before = support.acting_policy(checkpoints.find(support.train(job))[0]).act(0, situations)
    (moved,) = checkpoints.find(job.run.rename(tmp_path / "there"))
    policy = support.acting_policy(moved)
    np.testing.assert_array_equal(policy.act(0, situations), before)
    np.testing.assert_allclose(
        policy.act(0, situations[1:]), before[1:], atol=1e-5
    )  # whatever shares its batch
    (tmp_path / "there/base/vae/config.json").write_text("{}")
    with pytest.raises(InputError, match="gone or has changed"):
        support.acting_policy(moved)


def test_where_both_halves_do_not_fit_the_reasoner_is_read_once_for_the_known_tasks(
    trained, models, droid, tmp_path, monkeypatch
):
    windows = support.unsharded_policy(support.job(tmp_path, models["qwen"], [droid]))[1][0].spread(3)
    situations, checkpoint = list(map(situation_at, windows)), checkpoints.find(trained)[-1]
    expected = support.acting_policy(checkpoint).act(0, situations)
    monkeypatch.setattr(devices, "memory", lambda _: 1000)
    policy = checkpoint.spec.build(torch.float32)
    policy.load_for_acting(torch.device("cpu"), checkpoint.trained, False, [s.task for s in situations[:2]])
    assert all(parameter.is_meta for parameter in policy.prompts.reasoner.layers.parameters())
    np.testing.assert_array_equal(policy.act(0, situations), expected)
    policy.prompts.reasoner.loaded = lambda _: pytest.fail("a known prompt was read again")
    policy.act(0, situations)


def test_recorded_actions_pass_through_the_adapter_unchanged(models, droid, tmp_path):
    job = support.job(tmp_path, models["qwen"], [droid], policy__execute=8)
    (window,) = support.unsharded_policy(job)[1][0].spread(1)
    passed = job.spec.build(torch.float32).through_adapter(0, situation_at(window), window.actions[:5])
    np.testing.assert_allclose(passed, window.actions[:5], atol=1e-5)
