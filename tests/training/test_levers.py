"""Nothing that makes training faster or leaner changes a loss or a gradient."""

import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from embodia import checkpoints
from embodia.datasets.video import decoding
from embodia.platform import devices
from embodia.platform.tensors import local
from embodia.policies.cosmos3 import latents, policy
from embodia.policies.cosmos3.model.reasoner import Reasoner
from embodia.training.held_out import situation_at
from embodia.training.setup import build_trainer, choose_layout
from tests import flash, robots, support
from tests.training.gradients import assert_same_gradients

PLAIN = {
    "policy__prompt_cache_gib": 0,
    "policy__cache_latents": False,
    "policy__cache_pictures": False,
    "recompute": "none",
    "loader_threads": 1,
}


def two_steps(job, layout=None):
    """The trainer, its losses, and the gradients of its second step."""
    trainer = build_trainer(job, layout or choose_layout(job))
    gradients = {}
    step = trainer.optimizer.step

    def spy(loss):
        gradients.update({name: local(p.grad).clone() for name, p in trainer.optimizer.parameters.items()})
        return step(loss)

    trainer.optimizer.step = spy
    losses = [trainer.step()["loss"] for _ in range(2)]
    return trainer, losses, gradients


@pytest.fixture(scope="module")
def make_job(one_rank, models, droid, tmp_path_factory):
    return lambda **keys: support.job(tmp_path_factory.mktemp("run"), models["edge"], [droid], **PLAIN | keys)


@pytest.fixture(scope="module")
def plain(make_job):
    return two_steps(make_job())[1:]


def assert_same(job, plain):
    trainer, losses, gradients = two_steps(job)
    np.testing.assert_allclose(losses, plain[0], atol=1e-4)
    torch.testing.assert_close(gradients, plain[1], atol=1e-4, rtol=0)
    return trainer


def assert_same_in_every_tensor(job, plain, layout=None):
    """This is stricter than `assert_same`, whose absolute tolerance lets small gradients pass."""
    _, losses, gradients = two_steps(job, layout)
    np.testing.assert_allclose(losses, plain[0], atol=1e-4)
    assert_same_gradients(gradients, plain[1], tolerance=1e-3)
    torch.testing.assert_close(gradients, plain[1], atol=1e-4, rtol=0)


def assert_near(job, plain):
    trainer, losses, gradients = two_steps(job)
    np.testing.assert_allclose(losses, plain[0], rtol=0.01)
    ours, exact = (torch.cat([g.flatten() for g in found.values()]) for found in (gradients, plain[1]))
    assert torch.cosine_similarity(ours, exact, dim=0) > 0.99
    return trainer


@pytest.fixture
def ragged_calls():
    if torch.accelerator.is_available():
        pytest.skip("the tests marked for a GPU run the real kernels")
    torch.compiler.reset()
    with flash.kernels() as calls:
        yield calls


@pytest.mark.parametrize(
    "keys",
    [
        {"recompute": "cheap"},
        {"recompute": "all"},
        {"micro_batch": 1},
        {"micro_batch": 3},
        {"loader_threads": 3},
    ],
    ids=str,
)
def test_levers_of_the_trainer(make_job, plain, keys):
    assert_same_in_every_tensor(make_job(**keys), plain)


def test_recomputing_within_a_budget(make_job, plain):
    job = make_job(recompute="auto", micro_batch=4)
    assert support.trainer(job).layout.recompute == ("none",) * 3
    mixed = replace(choose_layout(job), recompute=("all", "cheap", "none"))
    assert_same_in_every_tensor(job, plain, mixed)


def test_kept_prompts_free_the_reasoner_before_the_generator_takes_its_memory(make_job, plain, monkeypatch):
    storages, alive, fill = [], [], policy.fill

    def watching(module, *arguments):
        alive.append(sum(not storage.expired() for storage in storages))
        fill(module, *arguments)
        storages.extend(StorageWeakRef(local(p).untyped_storage()) for p in module.parameters())

    monkeypatch.setattr(policy, "fill", watching)
    assert_same(make_job(policy__prompt_cache_gib=1), plain)
    assert alive == [0, 0]


def test_without_them_the_reasoner_makes_one_pass_a_step_over_distinct_prompts(make_job, monkeypatch):
    trainer, passes, forward = support.trainer(make_job(batch=16, micro_batch=2)), [], Reasoner.forward
    monkeypatch.setattr(
        Reasoner, "forward", lambda self, prompts: passes.append(prompts) or forward(self, prompts)
    )
    trainer.step()
    assert len(passes) == 1
    assert len(set(passes[0])) == len(passes[0]) < 16


def test_cached_latents_spare_the_decoder_and_survive_damage(make_job, plain, monkeypatch, tmp_path):
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path))

    def cached_run():
        trainer = assert_same(make_job(policy__cache_latents=True), plain)
        trainer.close()
        trainer.policy.latent_cache.flush()

    cached_run()
    next(tmp_path.rglob("*.safetensors")).write_bytes(b"cut short")
    cached_run()
    monkeypatch.setattr(decoding, "decode", lambda *_: pytest.fail("a cached window was decoded"))
    cached_run()


def test_cached_latents_of_a_replaced_video_are_not_used(one_rank, models, droid, monkeypatch, tmp_path):
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "home"))
    data = shutil.copytree(droid, tmp_path / "data")

    def losses(cached):
        keys = PLAIN | {"policy__cache_latents": cached}
        trainer, values, _ = two_steps(support.job(tmp_path / "run", models["edge"], [data], **keys))
        trainer.close()
        if cached:
            trainer.policy.latent_cache.flush()
        return values

    before = losses(cached=True)
    assert list((tmp_path / "home").rglob("*.safetensors"))

    # Only one video changes. The tables stay as they are, and with them the data set's fingerprint.
    rng = np.random.default_rng(1)
    episodes = [robots.episode(robots.DROID, 24, (54, 96), "other", rng) for _ in range(4)]
    other = robots.write(tmp_path / "other", robots.DROID, episodes)
    video = max(other.rglob("*.mp4"))
    shutil.copyfile(video, data / video.relative_to(other))

    after = losses(cached=True)
    np.testing.assert_allclose(after, losses(cached=False), atol=1e-4)
    assert np.abs(np.subtract(after, before)).max() > 1e-3


@pytest.mark.parametrize(
    "recompute",
    ["none", pytest.param("cheap", marks=pytest.mark.slow), pytest.param("all", marks=pytest.mark.slow)],
)
def test_compiled_blocks_share_one_graph_whatever_the_prompts(make_job, plain, recompute):
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        trainer = assert_same(make_job(compile=True, recompute=recompute, policy__cache_latents=True), plain)
        for _ in range(6):
            trainer.step()
    assert trainer.compiled


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("recompute", "forwards"), [("none", 1), ("cheap", 1), ("all", 2)])
def test_ragged_attention_has_few_shapes_whatever_the_prompts(
    make_job, plain, ragged_calls, recompute, forwards, compiled
):
    job, calls = make_job(compile=compiled, recompute=recompute, policy__cache_latents=True), ragged_calls
    with torch._dynamo.config.patch(error_on_recompile=True):
        trainer = assert_same(job, plain)
        for _ in range(6):
            trainer.step()
    assert len(calls.forward) == forwards * calls.backward
    assert len({call.real_keys for call in calls.forward}) >= 6
    assert len({call.shape for call in calls.forward}) <= 2  # they may lie on both sides of a round number


@pytest.mark.slow
def test_a_mix_in_uneven_passes_may_need_more_graphs_than_torch_allows_by_default(
    one_rank, models, droid, libero, tmp_path, traced_only
):
    def losses(compiled):
        keys = PLAIN | {"batch": 5, "micro_batch": 2, "policy__modes": {"policy": 1, "video": 1}}
        keys |= {"compile": compiled, "policy__cache_latents": True}
        job = support.job(tmp_path, models["qwen"], [droid, libero], **keys)
        trainer = build_trainer(job, replace(choose_layout(job), recompute=("all", "cheap", "cheap")))
        return [trainer.step()["loss"] for _ in range(8)]

    np.testing.assert_allclose(losses(True), losses(False), atol=1e-4)
    assert traced_only["unique_graphs"] > torch._dynamo.config.recompile_limit


@pytest.mark.slow
def test_compiled_bf16_with_ragged_attention_stays_near_eager_fp32(make_job, plain, ragged_calls):
    job = make_job(precision="bfloat16", compile=True, recompute="cheap", policy__cache_latents=True)
    assert assert_near(job, plain).compiled
    assert ragged_calls.backward


@pytest.mark.slow
def test_the_compiled_vae_and_augmentation(make_job):
    torch.compiler.reset()
    _, losses, gradients = two_steps(make_job(policy__augment=True))
    _, compiled_losses, compiled_gradients = two_steps(make_job(policy__augment=True, compile=True))
    np.testing.assert_allclose(compiled_losses, losses, rtol=1e-4)
    torch.testing.assert_close(
        compiled_gradients, gradients, atol=1e-3, rtol=0
    )  # a pixel may round the other way


@pytest.mark.parametrize("augment", [False, True])
def test_cached_pictures_spare_the_decoder_and_change_no_loss(make_job, monkeypatch, tmp_path, augment):
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path))
    keys = {"policy__robot": {"canvas": [96, 96], "view_size": [40, 64]}, "policy__augment": augment}

    def losses(cached):
        trainer, found, _ = two_steps(make_job(policy__cache_pictures=cached, batch=16, **keys))
        trainer.close()
        return found

    expected = losses(cached=False)
    assert not list(tmp_path.rglob("*.rgb"))
    np.testing.assert_allclose(losses(cached=True), expected, rtol=1e-3 if torch.cuda.is_available() else 0)
    monkeypatch.setattr(decoding, "decode", lambda *_: pytest.fail("a cached picture was decoded"))
    np.testing.assert_allclose(losses(cached=True), expected, rtol=1e-3 if torch.cuda.is_available() else 0)


def test_a_restart_does_not_let_the_caches_take_more_of_the_disk(make_job, monkeypatch, tmp_path):
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path))
    pictures = 4 * 24 * 3 * (40 * 64 * 3)  # episodes, frames, cameras, bytes

    def written():
        return sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())

    # Half of this disk holds either cache, and not both.
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2.1 * pictures - written()))
    keys = {"policy__robot": {"canvas": [96, 96], "view_size": [40, 64]}, "batch": 32}
    for _ in range(2):
        trainer = two_steps(make_job(policy__cache_pictures=True, policy__cache_latents=True, **keys))[0]
        trainer.close(), trainer.policy.latent_cache.flush()
    assert written() > 0.1 * pictures and not list(tmp_path.rglob("*.rgb"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("accelerator", marks=pytest.mark.gpu)])
def test_latents_that_wait_for_a_slow_disk_are_few_and_on_the_host(device, tmp_path, monkeypatch):
    device = torch.device("cpu") if device == "cpu" else devices.current()
    disk, places, write = threading.Event(), [], latents._write
    monkeypatch.setattr(latents, "_MOST_WAITING", 4)
    monkeypatch.setattr(
        latents, "_write", lambda *a: (disk.wait(60), places.append(a[1].device.type), write(*a))
    )
    cache, accepted = latents.LatentCache((), 2), []

    def put_all():
        for number in range(20):
            cache.put(tmp_path / str(number), torch.full((48, 5, 24, 32), number, device=device))
            accepted.append(number)

    (encoder := threading.Thread(target=put_all)).start()
    encoder.join(2)
    assert len(accepted) == 4
    disk.set(), encoder.join(), cache.flush()
    assert set(places) == {"cpu"}
    assert [cache.get(tmp_path / str(number)).unique().item() for number in range(20)] == list(range(20))


@pytest.mark.parametrize("cached", [False, True])
def test_a_vae_of_nvidias_cost_is_compiled_whether_or_not_latents_are_cached(make_job, monkeypatch, cached):
    monkeypatch.setattr(policy.cost, "encoder_flops", lambda *_: 3.53e6 * 17 * 256 * 256)
    trainer = support.trainer(make_job(compile=True, policy__cache_latents=cached))
    assert trainer.policy.vae._compiled_call_impl and bool(trainer.policy.latent_cache) == cached


def test_bf16_keeps_fp32_masters_and_stays_near_fp32(make_job, plain):
    trainer = assert_near(make_job(precision="bfloat16"), plain)
    assert {p.dtype for p in trainer.optimizer.parameters.values()} == {torch.float32}
    assert {p.dtype for p in trainer.policy.prompts.reasoner.parameters()} == {torch.bfloat16}


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", ["none", "cheap", "all"])
def test_on_a_gpu_compiled_bf16_with_flash_attention_stays_near_eager_fp32(make_job, plain, recompute):
    torch.compiler.reset()
    assert_near(make_job(precision="bfloat16", compile=True, recompute=recompute), plain)


@pytest.mark.gpu
def test_on_a_gpu_the_host_waits_for_nothing_inside_a_step(make_job):
    if not torch.cuda.is_available():
        pytest.skip("only CUDA reports synchronisation")
    trainer = two_steps(make_job(precision="bfloat16", policy__augment=True))[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        norm = trainer.work()[1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert norm.isfinite()


@pytest.mark.slow
def test_compiled_blocks_give_the_same_actions(trained, make_job):
    torch.compiler.reset()
    situations = [situation_at(window) for window in support.unsharded_policy(make_job())[1][0].spread(2)]
    eager, compiled = (support.acting_policy(checkpoints.find(trained)[-1], way) for way in (False, True))
    np.testing.assert_allclose(compiled.act(0, situations), eager.act(0, situations), atol=1e-4)
