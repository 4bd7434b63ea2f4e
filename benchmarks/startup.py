"""This benchmark times a whole `embodia train` to its first optimizer step, beside `lerobot-train`.

Both train LeRobot's ACT at its published size, with a random backbone, on the same data with the same batch.
The clock starts before the command does, and stops when the command reports its first step. Every run of ours
has an empty EMBODIA_HOME, so it also makes its MLflow store. The first round only warms the disk's cache.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from embodia.platform import devices
from tests import robots

BATCH = 8
RECIPE = {
    "model": "new",
    "policy": {"type": "lerobot", "name": "act", "config": {"pretrained_backbone_weights": None}},
    "optimizer": {"lr": 1e-5, "weight_decay": 1e-4, "clip_norm": 10, "ema": False},
    "batch": BATCH,
    "precision": "float32",
    "compile": False,
    "steps": 1000,
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
_MOST_SECONDS = 600


def _program(name):
    return str(Path(sys.executable).with_name(name))


def embodia(data, folder):
    """Return the command, the file in which it reports its first step, and the text of that report."""
    (folder / "act.yaml").write_text(json.dumps(RECIPE))
    command = [_program("embodia"), "train", folder / "act.yaml", "--data", data, "--out", folder / "run"]
    return [*command, "--workers", "1"], folder / "run/events.jsonl", '"first_step"'


def lerobot(data, folder):
    flags = {
        "dataset.repo_id": "local/benchmark",
        "dataset.root": data,
        "policy.type": "act",
        "policy.pretrained_backbone_weights": "null",
        "policy.device": devices.kind().type,
        "policy.push_to_hub": "false",
        "trackio.enable": "false",
        "batch_size": BATCH,
        "steps": RECIPE["steps"],
        "log_freq": 1,
        "output_dir": folder / "run",
    }
    command = [_program("lerobot-train"), *(f"--{key}={value}" for key, value in flags.items())]
    return command, folder / "log", "step:1 "


def seconds_to_first_step(side, data):
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        command, report, sign = side(data, Path(scratch))
        environment = os.environ | _OFFLINE | {"EMBODIA_HOME": f"{scratch}/home"}
        for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
            environment.pop(name, None)
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            while not (report.exists() and sign in report.read_text(errors="replace")):
                if process.poll() is not None or time.perf_counter() - start > _MOST_SECONDS:
                    sys.exit(f"{command[0]} took no step:\n{Path(log.name).read_text()[-3000:]}")
                time.sleep(0.02)
            return time.perf_counter() - start
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its own session, with any loader processes
            process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, help="an ingested data set; by default, a made-up one")
    options = parser.parse_args()
    sides = {"embodia train": embodia, "lerobot-train": lerobot}
    seconds = {name: [] for name in sides}
    with tempfile.TemporaryDirectory() as scratch:
        data = options.data or robots.make_dataset(Path(scratch, "data"), robots.DROID, 10, 120, (96, 128))
        for _ in range(options.rounds + 1):
            for name, side in sides.items():
                seconds[name].append(seconds_to_first_step(side, data.resolve()))
    print(f"{'command':<16}{'median s':>9}  each round")
    for name, (_, *timed) in seconds.items():
        print(f"{name:<16}{statistics.median(timed):>9.1f}  {', '.join(f'{one:.1f}' for one in timed)}")
    ours, theirs = (statistics.median(timed) for _, *timed in seconds.values())
    print(json.dumps({"ratios": {"first_step": round(theirs / ours, 2)}}))


if __name__ == "__main__":
    main()
