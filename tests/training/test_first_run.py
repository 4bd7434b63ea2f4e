"""A first run copes with little memory, a slow loader and no compiler, and one rank needs no Ray."""

import signal
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch

from embodia import checkpoints
from embodia.datasets.video import decoding
from embodia.errors import InputError
from embodia.platform import cluster, devices
from embodia.policies.cosmos3.policy import Cosmos3Policy
from embodia.stages.train import Train
from embodia.training import prefetch
from embodia.training.estimate import layouts
from embodia.training.setup import choose_layout
from tests import support

KEYS = {"batch": 16, "steps": 3, "compile": False, "save_untrained": False, "policy.cache_latents": False}


@pytest.fixture
def command(one_rank, models, droid, tmp_path, monkeypatch):
    """The train stage, on one worker, where any use of Ray fails the test."""
    pytest.importorskip("mlflow")
    monkeypatch.setattr(cluster, "connect", lambda: pytest.fail("it started Ray"))

    def run(name, **keys):
        # At this size, the activations outweigh the weights.
        keys = KEYS | {"model": str(models["edge"]), "policy.robot.canvas": [96, 96]} | keys
        return Train("tiny", [droid], workers=1, overrides=keys).run(tmp_path / name).out

    return run


def run_out_of_memory(monkeypatch, when):
    loss = Cosmos3Policy.loss

    def limited(self, encoded):
        if when(encoded):
            torch.empty(2**60, dtype=torch.uint8, device=self.device)  # the allocator's own error
        return loss(self, encoded)

    monkeypatch.setattr(Cosmos3Policy, "loss", limited)


@pytest.mark.slow
def test_after_running_out_of_memory_it_plans_with_less_and_gets_the_same_losses(
    command, monkeypatch, capsys
):
    roomy = command("roomy", batch=48, steps=2)
    run_out_of_memory(monkeypatch, lambda encoded: len(encoded) > 24)
    tight = command("tight", batch=48, steps=2)
    sizes = [start["layout"]["micro_batch"] for start in support.events(tight, "started")]
    assert sizes[0] == 48 and sizes[-1] <= 24
    assert "ran out of memory" in capsys.readouterr().err
    np.testing.assert_allclose(support.metrics(tight), support.metrics(roomy), rtol=1e-4)


def test_running_out_with_the_leanest_layout_ends_in_one_message_and_frees_the_model(command, monkeypatch):
    run_out_of_memory(monkeypatch, lambda _: True)
    models, load = [], Cosmos3Policy.load_for_training
    monkeypatch.setattr(
        Cosmos3Policy, "load_for_training", lambda *a: models.append(weakref.ref(a[0].generator)) or load(*a)
    )
    with pytest.raises(InputError, match=r"ran out of memory.*no layout needs less") as still_held:
        command("run", batch=2)
    assert (
        still_held.value and models and not any(model() for model in models)
    )  # a sweep's next run needs room


def test_the_plan_leaves_alone_what_another_program_holds(one_rank, models, droid, tmp_path, monkeypatch):
    job = support.job(tmp_path, models["qwen"], [droid], batch=256)
    wanted = layouts.peak_bytes(job.recipe, job.workload, choose_layout(job))
    monkeypatch.setattr(devices, "free_memory", lambda _: wanted // 2)
    assert layouts.peak_bytes(job.recipe, job.workload, choose_layout(job)) < wanted // 2


def test_steps_that_wait_for_data_are_reported_once(command, monkeypatch, capsys):
    prepare = Cosmos3Policy.prepare
    monkeypatch.setattr(Cosmos3Policy, "prepare", lambda *a: time.sleep(0.5) or prepare(*a))
    run = command("run", batch=1, steps=13)
    assert len(support.events(run, "waiting_for_data")) == 1
    assert "Steps wait for data" in capsys.readouterr().err


@pytest.mark.slow
def test_without_a_compiler_it_says_so_and_plans_for_eager_code(command, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    asked, eager = (
        support.events(command(str(on), compile=on, steps=1), "started")[0] for on in (True, False)
    )
    assert not asked["compiled"] and "compiler" in asked["missing_compiler"]
    assert asked["planned_bytes"] == eager["planned_bytes"]
    assert "Training runs eagerly" in capsys.readouterr().err


@pytest.mark.parametrize(("cores", "ranks", "threads"), [(128, 8, 15), (16, 1, 15), (2, 2, 2), (256, 1, 32)])
def test_the_loader_takes_its_ranks_share_of_the_cores(monkeypatch, cores, ranks, threads):
    from embodia.platform.config import settings
    from embodia.training.recipe import Recipe

    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert prefetch.thread_count(settings.load("recipe", "own-robot", Recipe)) == threads


def test_many_threads_share_a_load_and_keep_few_in_memory():
    drawn, all_at_work = [], threading.Barrier(16, timeout=30)

    def loads():
        for first in range(0, 3200, 32):
            drawn.append(first)
            yield range(first, first + 32)

    ahead = prefetch.prefetched(lambda n: (all_at_work.wait(), -n)[1], loads(), 16, together=lambda n: n)
    assert next(ahead) == [-n for n in range(32)]
    assert len(drawn) == 3
    assert sum(map(len, ahead)) == 3200 - 32


def test_held_out_windows_are_decoded_off_the_training_thread(one_rank, models, droid, tmp_path, monkeypatch):
    trainer = support.trainer(
        support.job(tmp_path, models["qwen"], [droid], data={"held_out": 0.25}, held_out_windows=4)
    )
    trainer.close()
    threads, decode = [], decoding.decode
    monkeypatch.setattr(
        decoding, "decode", lambda *a: threads.append(threading.current_thread()) or decode(*a)
    )
    assert trainer.measure_held_out().keys() == {"held_out_loss", "action_error"}
    assert threads and threading.current_thread() not in threads


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_single_rank_cleanly_and_sigterm_saves_first(droid, tmp_path, sent):
    arguments = [
        "train",
        "tiny",
        "--data",
        droid,
        "--out",
        tmp_path,
        "--steps",
        100_000,
        "--set=compile=false",
    ]
    process = subprocess.Popen(
        [sys.executable, "-m", "embodia", *map(str, arguments)],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    try:
        support.wait_until(
            lambda: (tmp_path / "metrics.jsonl").exists() and support.metrics(tmp_path), process
        )
        process.send_signal(sent)
        assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 130
    finally:
        process.kill()
    if sent == signal.SIGTERM:
        assert checkpoints.of_run(tmp_path)[-1].step == len(support.metrics(tmp_path))
