"""A program under torchrun may train more than once, with or without a process group of its own."""

import json
import socket
import subprocess
import sys

import pytest

_PROGRAM = """
import datetime, json, os, sys
from pathlib import Path
import torch, torch.distributed as dist
import embodia
from embodia.training.trainer import Trainer

data, folder = sys.argv[1], Path(sys.argv[2])
rank, outcomes = os.environ["RANK"], []

def train(name, steps):
    keys = {"compile": False, "batch": 2, "save_untrained": False, "optimizer.decay_steps": 10}
    try:
        outcomes.append(embodia.train("tiny", data, folder / name, steps=steps, overrides=keys).get("step"))
    except (embodia.InputError, RuntimeError) as error:
        outcomes.append(type(error).__name__)

def refuse(_):
    raise embodia.InputError("Only the first rank has bad data.")

train("foreign", 1)
step = Trainer.step
if rank == "0":
    Trainer.step = refuse
train("run", 1)
Trainer.step = step
train("run", 1)
train("run", 2)
assert not dist.is_initialized()

timeout = datetime.timedelta(seconds=123)
dist.init_process_group("gloo", timeout=timeout)
train("foreign", 1)
train("run", 3)
train("run", 3)
dist.all_reduce(total := torch.ones(1))
assert total == 2 and dist.group.WORLD._get_backend(total.device).options._timeout == timeout
dist.destroy_process_group()
(folder / f"{rank}.json").write_text(json.dumps(outcomes))
"""


@pytest.mark.slow
def test_calls_follow_each_other_also_after_an_error_on_the_first_rank(droid, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "program.py").write_text(_PROGRAM)
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign/notes.txt").touch()
    with socket.create_server(("127.0.0.1", 0)) as free:
        rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    with subprocess.Popen([*torchrun, tmp_path / "program.py", droid, tmp_path]) as program:
        try:
            assert program.wait(400) == 0
        finally:
            program.terminate()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == ["InputError", "InputError", 1, 2, "InputError", 3, 3]
    assert second == ["InputError", "RuntimeError", None, None, "InputError", None, None]
