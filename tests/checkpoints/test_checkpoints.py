import json
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors import SafetensorError

from embodia import checkpoints
from embodia.checkpoints import resuming, saving
from embodia.errors import InputError
from embodia.platform import devices, tensors
from embodia.training.held_out import situation_at
from tests import support


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


def can_resume(checkpoint):
    return (checkpoint.path / "resume/resume.json").exists()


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
    (run / "checkpoints/step-00000004").rename(run / ".checkpoint-0.partial")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    support.train(support.job(run, models["qwen"], [droid], steps=4, save_every=2))
    assert support.metrics(run, "step") == [1, 2, 3, 4]
    np.testing.assert_allclose(support.metrics(run), support.metrics(trained), atol=1e-5)


def test_only_old_resume_parts_are_pruned(run, models, droid):
    support.train(support.job(run, models["qwen"], [droid], steps=5, save_every=2))
    assert [(c.step, can_resume(c), c.trained.exists()) for c in checkpoints.of_run(run)] == [
        (2, False, True),
        (4, True, True),
        (5, True, True),
    ]


def test_one_flipped_bit_is_noticed(run):
    checkpoint = checkpoints.find(run)[-1]
    assert checkpoint.seems_intact
    flip_a_byte(next((checkpoint.path / "policy/ema").glob("*.safetensors")))
    assert not checkpoint.seems_intact
    with pytest.raises(InputError, match=r"policy/ema.*checksum"):
        checkpoint.verify()


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("resume/rank-00000.safetensors", flip_a_byte),
        ("policy/weights/part-00000.safetensors", Path.unlink),
        ("checkpoint.json", lambda file: file.write_text("{")),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(run, trained, models, droid, file, damage):
    damage(run / "checkpoints/step-00000004" / file)
    support.train(support.job(run, models["qwen"], [droid], steps=4, save_every=2))
    assert [
        (event["step"], "step-00000004" in event["cause"]) for event in support.events(run, "damaged")
    ] == [(2, True)]
    assert (run / "damaged/step-00000004/resume/resume.json").exists()
    np.testing.assert_allclose(support.metrics(run), support.metrics(trained), atol=1e-5)


def test_a_store_that_does_not_answer_condemns_no_checkpoint(run, models, droid, monkeypatch):
    monkeypatch.setattr(checkpoints.format, "checksum", mock.Mock(side_effect=TimeoutError))
    with pytest.raises(TimeoutError):
        support.train(support.job(run, models["qwen"], [droid], steps=5))
    assert len(checkpoints.of_run(run)) == 2


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "save_file", mock.Mock(side_effect=SafetensorError("I/O: (os error 28)")))
    with pytest.raises(InputError, match="No space left"):
        saving._write(tmp_path, {"a.safetensors": {"a": (0, torch.ones(2))}})


def test_with_no_intact_checkpoint_nothing_is_touched(run, models, droid):
    for file in run.glob("checkpoints/*/resume/*.safetensors"):
        flip_a_byte(file)
    with pytest.raises(InputError, match=r"No checkpoint .* can be resumed.*checksum"):
        support.train(support.job(run, models["qwen"], [droid], steps=5))
    assert (len(checkpoints.of_run(run)), len(support.metrics(run))) == (2, 4)


def test_training_goes_on_while_a_checkpoint_is_written(
    one_rank, trained, models, droid, tmp_path, monkeypatch
):
    write, seen = saving._write, []

    def slow_disk(folder, contents):
        while len(support.metrics(tmp_path)) < 4:
            time.sleep(0.02)
        seen.append(len(checkpoints.folders(tmp_path)))
        return write(folder, contents)

    monkeypatch.setattr(saving, "_write", slow_disk)
    support.train(support.job(tmp_path, models["qwen"], [droid], steps=4, save_every=2))
    assert seen == [0, 1]
    ours, theirs = (support.tensors(r / "checkpoints/step-00000002/resume") for r in (tmp_path, trained))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
def test_twenty_kills_lose_no_committed_checkpoint(models, droid, tmp_path):
    def job(run, steps):
        return support.job(tmp_path / run, models["qwen"], [droid], steps=steps, save_every=1)

    rng, run, committed, during_saves = np.random.default_rng(0), tmp_path / "killed", {}, 0
    for kill in range(20):
        with support.started_ranks(2, support.train, job("killed", 1000)) as (ranks, _):
            abandoned = set(run.glob(".checkpoint-*"))
            # Every other kill comes during a save, and the rest at some time after one.
            while (
                len(checkpoints.folders(run)) == len(committed)
                if kill % 2
                else not set(run.glob(".checkpoint-*")) - abandoned
            ):
                assert ranks[0].is_alive()
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.3 if kill % 2 else 0.03))
            ranks[rng.integers(2)].kill()
            time.sleep(rng.uniform(0, 0.05))
        during_saves += bool(set(run.glob(".checkpoint-*")) - abandoned)
        now = {one.step: one.identity for one in checkpoints.of_run(run)}
        assert committed.items() <= now.items()
        assert not any(one.first_damaged(one.manifest.sha256) for one in checkpoints.of_run(run))
        committed = now
    assert during_saves >= 8 and len(committed) >= 10
    resumed, undisturbed = (
        support.train_on_ranks(job(name, max(committed) + 1), 2) for name in ("killed", "calm")
    )
    assert support.events(resumed, "damaged") == []
    np.testing.assert_allclose(support.metrics(resumed), support.metrics(undisturbed), atol=1e-4)


@pytest.mark.slow
def test_in_s3_a_run_resumes_on_other_ranks_and_past_damage(s3_path, trained, models, droid):
    support.train_on_ranks(support.job(s3_path, models["qwen"], [droid], steps=3, save_every=1), 2)
    (s3_path / "checkpoints/step-00000003/resume/rank-00001.safetensors").write_bytes(b"cut short")
    support.train_on_ranks(support.job(s3_path, models["qwen"], [droid], steps=4, save_every=1), 1)
    np.testing.assert_allclose(support.metrics(s3_path), support.metrics(trained), atol=1e-4)
    assert [can_resume(one) for one in checkpoints.of_run(s3_path)] == [False, False, True, True]
    assert (s3_path / "damaged/step-00000003/checkpoint.json").exists()


def test_a_newer_format_is_refused(run):
    manifest = run / "checkpoints/step-00000004/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    for read in (checkpoints.find, resuming.readable):
        with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
            read(run)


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
    monkeypatch.setattr(devices, "free_memory", lambda _: 1000)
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
