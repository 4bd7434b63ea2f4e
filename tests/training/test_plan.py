import json
import re
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from benchmarks import tracing
from embodia.cli import app
from embodia.errors import InputError
from embodia.policies.cosmos3 import tiny
from embodia.policies.cosmos3.model.architecture import PUBLISHED
from embodia.tools.plan import plan
from embodia.training.data_mix import balanced_order
from embodia.training.distributed import compression
from embodia.training.estimate import layouts, speed
from embodia.training.layout import Cluster, Layout
from embodia.training.source import SampleQueue
from tests import robots, support


@pytest.mark.parametrize(
    ("recipe", "counts"),
    [
        ("edge-droid", (322, 1_423_383_232, 3_369_657_024)),
        ("nano-droid", (410, 6_982_401_216, 15_173_669_120)),
        ("nano-libero", (410, 6_982_401_216, 15_173_669_120)),
        ("super-droid", (718, 31_256_947_904, 64_019_736_832)),
    ],
)
def test_the_published_sizes_need_no_download(recipe, counts, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("it downloads"))
    found = json.loads(CliRunner().invoke(app, ["plan", recipe, "--json"]).stdout)
    assert (found["trainable_tensors"], found["trainable_parameters"], found["total_parameters"]) == counts
    assert found["fits"]


def test_as_in_the_published_run_super_needs_two_nodes():
    refused = CliRunner().invoke(app, ["plan", "super-droid", "--nodes", "1"])
    assert isinstance(refused.exception, InputError)
    assert "--nodes 2 --gpus-per-node 8" in str(refused.exception)
    assert re.search(r"Estimates.*Fits +no", refused.stdout, re.DOTALL)
    assert plan("super-droid", nodes=2)["fits"]


def test_a_machine_without_a_compiler_plans_what_the_cluster_will_do(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda _: None)
    compiled, eager = (
        plan("edge-droid", nodes=1, overrides={"compile": on, "micro_batch": 1, "recompute": "none"})
        for on in (True, False)
    )
    assert compiled["peak_bytes_per_gpu"] < eager["peak_bytes_per_gpu"]


def test_lora_on_edge_fits_one_small_gpu():
    found = plan("own-robot", gpu_memory=24)
    assert (found["fits"], found["nodes"], found["gpus_per_node"]) == (True, 1, 1)


def test_a_named_card_is_planned_with_its_own_memory_and_rate():
    h100, rtx = (plan("own-robot", gpu=name) for name in ("H100", "RTX 4090"))
    assert rtx["peak_bytes_per_gpu"] < 0.9 * 24 * 2**30 < h100["peak_bytes_per_gpu"]
    assert rtx["seconds_per_step"] / h100["seconds_per_step"] == pytest.approx(989 / 165, rel=0.01)
    with pytest.raises(InputError, match=r"--gpu-memory and --tflops.*RTX-4090"):
        plan("own-robot", gpu="GTX 1080")


def test_the_plan_counts_the_vae_and_decoding_until_the_caches_are_full(tmp_path):
    data = robots.make_dataset(tmp_path / "data", robots.DROID, episodes=1, frames=4, size=(480, 640))

    def planned(cores=8, **keys):
        keys = {f"policy.{key}": value for key, value in keys.items()} | {"batch": 2}
        return plan("own-robot", [data], gpus_per_node=1, hardware={"cores": cores}, overrides=keys)

    cached, uncached = planned(), planned(cores=2, cache_latents=False, cache_pictures=False)
    assert cached["first_pass"]["steps"] == 2 and cached["decoding_seconds_per_step"] == 0
    assert cached["first_pass"]["flops_per_step"] == uncached["flops_per_step"] > cached["flops_per_step"]
    # One busy server core was measured to decode such a window in 190 ms.
    assert uncached["seconds_per_step"] == pytest.approx(2 * 0.19, rel=0.05)
    assert cached["cache_bytes"] > 4 * 3 * 192 * 256 * 3 and uncached["cache_bytes"] == 0


def test_lora_shards_its_frozen_weights_only_where_they_do_not_fit():
    keys = {"model": "nvidia/Cosmos3-Super"}
    edge, large = (plan("own-robot", gpu="4090", gpus_per_node=8, nodes=1, overrides=k) for k in ({}, keys))
    assert (edge["layout"]["whole_frozen_weights"], edge["layout"]["frozen_shard"]) == (True, 1)
    assert large["fits"] and not large["layout"]["whole_frozen_weights"]


@pytest.mark.parametrize(
    "keys", [{"shard": 3}, {"sequence_parallel": 3}, {"batch": 7}, {"micro_batch": 0}], ids=str
)
def test_keys_that_do_not_go_with_the_cluster_are_named(keys):
    with pytest.raises(InputError, match=next(iter(keys))):
        plan("edge-droid", nodes=1, overrides=keys)


def test_train_makes_the_same_choice_or_refuses_alike(one_rank, models, droid, tmp_path):
    job = support.job(tmp_path, models["qwen"], [droid], batch=64)
    (tmp_path / "recipe.yaml").write_text(job.recipe.model_dump_json())

    def planned(gib):
        return plan(
            tmp_path / "recipe.yaml", [droid], nodes=1, gpus_per_node=1, overrides={"memory_gib": gib}
        )

    def within(gib):
        return replace(job, recipe=job.recipe.model_copy(update={"memory_gib": gib}))

    tight = 0.9 * planned(10)["peak_bytes_per_gpu"] / 2**30
    assert (
        support.trainer(within(tight)).layout.summary() == planned(tight)["layout"] != planned(10)["layout"]
    )
    with pytest.raises(InputError, match=re.escape(planned(1e-4)["refusal"])):
        support.trainer(within(1e-4))


@pytest.mark.slow
def test_super_takes_a_step_as_one_of_512_ranks_and_its_plan_holds(tmp_path):
    job = tracing.weightless_job(tmp_path, PUBLISHED["Super"], {"policy.prompt_cache_gib": 0})
    layout = layouts.choose(job.recipe, job.workload, Cluster(512, 8, layouts.usable_bytes(job.recipe, 80e9)))
    peak, wire = support.on_ranks(0, trace, job, layout)
    assert peak < 80e9
    assert layouts.peak_bytes(job.recipe, job.workload, layout) == pytest.approx(peak, rel=0.1)
    assert speed.traffic(job.recipe, job.workload, layout).between_nodes == pytest.approx(wire, rel=0.05)
    print(f"planned {layouts.peak_bytes(job.recipe, job.workload, layout):,} bytes, traced {peak:,}")


def trace(job, layout):
    with tracing.fake_trainer(job, layout) as trainer:
        with tracing.Memory().hold(trainer) as memory, tracing.Collectives(8) as collectives:
            losses = trainer.work()[0]
        assert losses.keys() == {"loss", "video_loss", "action_loss"}
        assert (trainer.optimizer.done, trainer.policy.prompts.reasoner is None) == (1, False)
    return memory.peak, collectives.wire


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (1, {}),
        (2, {"recompute": "all", "micro_batch": 8, "policy__prompt_cache_gib": 0}),
        pytest.param(1, {"compile": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_plan_holds_for_a_measured_small_run(droid, tmp_path, ranks, keys):
    sizes = {"hidden_size": 256, "intermediate_size": 1536, "num_hidden_layers": 6}
    tiny.write(tmp_path / "model", tracing.droid_tokenizer(), transformer=sizes)
    job = support.job(
        tmp_path / "run", tmp_path / "model", [droid], batch=32, policy__cache_latents=False, **keys
    )
    planned, measured = support.on_ranks(ranks, measure, job)
    assert planned == pytest.approx(measured, rel=0.15)
    print(f"planned {planned:,} bytes, measured {measured:,}")


def measure(job):
    trainer = support.trainer(job)
    loads = [trainer.samples.take(sum(map(len, load))) for load in trainer.local_batch.loads]
    trainer.close()
    trainer.samples = SampleQueue(cycle(loads))
    on_the_host = sum(pictures.nbytes for load in loads for sample in load for pictures in sample.pictures)
    trainer.step()
    measured = tracing.peak_tensor_bytes(trainer.step, trainer.device) - on_the_host
    return layouts.peak_bytes(job.recipe, job.workload, trainer.layout), measured


def test_long_and_short_samples_are_dealt_evenly():
    """In the stream's order, the first rank would get every long one."""
    costs = np.array([10.0] * 16 + [1.0] * 48)
    layout = Layout(Cluster(4, 4, 1e9), batch=64, accumulation=2, shard=4, frozen_shard=4)
    order = balanced_order(costs, layout)
    assert sorted(order) == list(range(64))
    assert costs[order].reshape(8, 8).sum(axis=1).tolist() == [26] * 8
    assert order[:8].tolist() == [0, 1, 16, 17, 18, 19, 20, 21]


def test_compression_is_unbiased_even_far_below_a_blocks_largest_value():
    rng = torch.Generator().manual_seed(0)
    values = torch.randn(300, generator=rng) * 1e-3
    values[0], repeats = 1, 20_000
    rounded = compression.unpack(compression.pack(values.expand(repeats, -1), rng), len(values))
    step = 1 / 127
    assert (rounded - values).abs().max() <= step
    assert (rounded.double().mean(dim=0) - values).abs().max() < 5 * step / 2 / repeats**0.5


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0])
def test_compression_hides_no_overflow_and_invents_none(value):
    rounded = compression.unpack(compression.pack(torch.tensor([[0.0, value]]), torch.Generator()), 2)
    assert rounded.isfinite().all() == (value == 0)
