"""What a machine does to a run, under Ray and under torchrun."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

from embodia import checkpoints
from tests import support

pytestmark = pytest.mark.slow


def arguments(data, run, *more):
    keys = {"compile": "false", "batch": 4, "save_untrained": "false", "optimizer.decay_steps": 100_000}
    options = [f"--set={key}={value}" for key, value in keys.items()]
    return list(map(str, ["train", "tiny", "--data", data, "--out", run, *options, *more]))


@contextlib.contextmanager
def running(command, **options):
    process = subprocess.Popen(command, start_new_session=True, text=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.Error):
            for ours in [*psutil.Process(process.pid).children(recursive=True), process]:
                ours.kill()


def test_a_hung_rank_is_replaced_and_sigterm_to_every_process_saves_first(droid, tmp_path):
    more = ["--workers", 2, "--steps", 100_000, "--save-every", 10, "--set", "collective_timeout=15"]
    with running([support.EMBODIA, *arguments(droid, tmp_path, *more)]) as command:
        support.wait_until(lambda: checkpoints.folders(tmp_path), command)
        children = psutil.Process(command.pid).children(recursive=True)
        hung = next(child for child in children if "RayTrainWorker" in " ".join(child.cmdline()))
        hung.suspend()
        support.wait_until(lambda: len(support.events(tmp_path, "first_step")) == 2, command)
        children = psutil.Process(command.pid).children(recursive=True)
        for process in [command, *children]:
            with contextlib.suppress(psutil.Error):
                process.terminate()
        assert command.wait(120) == 130
    (failure,), (stopped,) = (support.events(tmp_path, name) for name in ("failure", "stopped"))
    assert "imed out" in failure["cause"]
    assert checkpoints.of_run(tmp_path)[-1].step == stopped["step"] == len(support.metrics(tmp_path))
    assert [p for p in [hung, *children] if p.is_running() and p.status() != "zombie"] == []


def test_under_torchrun_a_killed_rank_is_restarted_and_sigterm_saves(one_rank, droid, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=1",
        *meeting,
    ]
    run = tmp_path / "run"
    with running(
        [*torchrun, "-m", "embodia", *arguments(droid, run, "--steps", 100_000, "--save-every", 5)]
    ) as command:
        support.wait_until(lambda: checkpoints.folders(run), command)
        os.kill(psutil.Process(command.pid).children()[-1].pid, signal.SIGKILL)
        support.wait_until(lambda: len(support.events(run, "first_step")) == 2, command)
        command.terminate()
        command.wait(120)
    assert len(support.events(run, "failure")) == 1
    steps = checkpoints.of_run(run)[-1].step
    assert [event["step"] for event in support.events(run, "stopped")] == [steps]

    printed = subprocess.check_output(
        [*torchrun, "-m", "embodia", *arguments(droid, run, "--steps", steps + 1, "--json")]
    )
    assert json.loads(printed)["step"] == steps + 1
    keys = {"policy__robot": {"canvas": [64, 64]}, "policy__prompt_dropout": 0, "steps": steps + 1}
    optimizer = {"lr": 2e-3, "warmup_steps": 20, "ema": False, "decay_steps": 100_000}
    alone = support.train(support.job(tmp_path / "alone", "tiny", [droid], optimizer=optimizer, **keys))
    np.testing.assert_allclose(support.metrics(run), support.metrics(alone), rtol=1e-4)
