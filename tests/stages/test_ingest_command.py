"""Through the real command, with Ray and MLflow."""

import contextlib
import json
import os
import random
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from tests.datasets.helpers import contents, convert, sample, write_aloha

pytestmark = pytest.mark.slow


def start(tmp_path, *arguments):
    command = [sys.executable, "-m", "embodia", "ingest", *map(str, arguments)]
    environment = os.environ | {"EMBODIA_HOME": str(tmp_path / "home")}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def kill_with_children(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        parent.suspend()
        for member in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.communicate()


def test_kills_at_random_moments_end_in_the_same_data_set(tmp_path):
    source, out, chance = tmp_path / "aloha", tmp_path / "out", random.Random(0)
    for number in range(40):
        noise = np.random.default_rng(number).integers(256, size=(30, 120, 160, 3), dtype=np.uint8)
        write_aloha(source / f"episode_{number}.hdf5", 30, number, observations__images__cam_high=noise)
    (source / "episode_7.hdf5").write_bytes(b"damaged")
    moments = [
        lambda n=n: len([*out.glob(".embodia/episodes/*")]) >= n
        for n in sorted(chance.sample(range(1, 35), 2))
    ]
    for workers, reached in zip((2, 1, 2), [*moments, (out / "videos").exists], strict=True):
        process = start(tmp_path, source, out, "--workers", workers)
        while not reached():
            assert process.poll() is None, process.communicate()[1]
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.01))
        kill_with_children(process)
        assert not (out / "meta/info.json").exists()
    summary = json.loads(start(tmp_path, source, out, "--json").communicate()[0])
    assert (summary["episodes"], summary["frames"], len(summary["rejected"])) == (39, 39 * 30, 1)
    assert contents(out) == contents(convert(source, tmp_path / "clean").out)


def test_bad_input_exits_2_with_one_line(tmp_path):
    process = start(tmp_path, sample("ros2db3-talker"), tmp_path / "out")
    output, message = process.communicate()
    assert (process.returncode, output, message.count("\n")) == (2, "", 1) and "Fill in lines" in message


def test_the_output_trains_in_lerobots_own_trainer(tmp_path):
    out = convert(sample("made-rlds-droid-layout"), tmp_path / "out", overrides={"pictures.height": 36}).out
    policy = {"type": "act", "device": "cpu", "push_to_hub": "false", "pretrained_backbone_weights": "null"}
    policy |= {"chunk_size": 8, "n_action_steps": 8, "dim_model": 32, "dim_feedforward": 32}
    options = {f"policy.{key}": value for key, value in policy.items()}
    options |= {"dataset.repo_id": "local/test", "dataset.root": out, "dataset.use_imagenet_stats": "false"}
    options |= {"trackio.enable": "false"}
    options |= {"output_dir": tmp_path / "run", "steps": 3, "batch_size": 2, "log_freq": 1, "num_workers": 0}
    command = [
        sys.executable,
        "-m",
        "lerobot.scripts.lerobot_train",
        *(f"--{k}={v}" for k, v in options.items()),
    ]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "loss:nan" not in done.stderr and (tmp_path / "run/checkpoints/last/pretrained_model").exists()
