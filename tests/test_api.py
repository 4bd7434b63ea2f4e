"""The public functions, called as a user's program calls them."""

import inspect
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import typer

import embodia
from embodia import cli
from tests import support

COMMANDS = typer.main.get_command(cli.app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_a_function_with_an_argument_for_each_flag(name):
    parameters = inspect.signature(getattr(embodia, "evaluate" if name == "eval" else name)).parameters
    flags = {flag.name.replace("assignments", "overrides") for flag in COMMANDS[name].params} - {"as_json"}
    assert set(parameters) - {"ready", "report", "stop"} == flags
    assert all(parameter.annotation is not parameter.empty for parameter in parameters.values())


def test_plan_gives_the_published_counts():
    found = embodia.plan("edge-droid", nodes=1, overrides={"batch": np.int64(64)})
    assert (found["trainable_tensors"], found["trainable_parameters"]) == (322, 1_423_383_232)


def test_data_and_checkpoints_go_through(droid, trained, tmp_path):
    made = embodia.ingest(droid, tmp_path / "data", limit=2)
    assert (made["episodes"], made["frames"], made["rejected"]) == (2, 48, [])
    assert embodia.inspect(tmp_path / "data")["episodes"] == 2
    assert embodia.export(trained, tmp_path / "export")["out"] == str(tmp_path / "export")
    assert (tmp_path / "export/transformer/config.json").exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: embodia.train("tniy", out, out), "Did you mean 'tiny'"),
        (lambda out: embodia.train("tiny", [], out), "at least one"),
        (lambda out: embodia.train("tiny", out, out, workers=0), "`workers` is 0"),
        (lambda out: embodia.train("tiny", out, out, steps=-1), "steps"),
        (lambda out: embodia.plan("tiny", model=out / "no model"), "no model"),
        (lambda out: embodia.record("maniskill:PushCube-v1", out, episodes=0), "`episodes` is 0"),
        (lambda out: embodia.run("demo", out, overrides={"trian": 1}), "Did you mean 'train'"),
    ],
)
def test_bad_input_raises(call, message, tmp_path):
    with pytest.raises(embodia.InputError, match=message):
        call(tmp_path / "out")


PROGRAM = """
import json, os, signal, time
import psutil, ray  # imported first, so it has read its switches before we set them
import embodia

before = signal.getsignal(signal.SIGTERM)
embodia.record("maniskill:PushCube-v1", "raw", episodes=2)
embodia.ingest("raw", "data")
trained = embodia.train("tiny", "data", "run", steps=2, overrides={"compile": False, "save_untrained": False})
scored = embodia.evaluate(trained["checkpoints"], "pushcube", "eval", episodes=1, overrides={"videos": 0})
children = [child.cmdline() for child in psutil.Process().children(recursive=True)]
print(json.dumps({
    "scores": [[score["step"], score["episodes"]] for score in scored["scores"]],
    "left": [words for words in children if "ray" in " ".join(words)],
    "variables": [name for name in os.environ if name.startswith(("NCCL_", "RAY_AUTH_TOKEN"))],
    "handler kept": signal.getsignal(signal.SIGTERM) == before,
}))
"""


@pytest.mark.slow
def test_one_program_runs_stage_after_stage_and_is_left_as_it_was(tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NCCL_", "RAY_"))}
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True, timeout=900
    )
    assert json.loads(printed) == {"scores": [[2, 1]], "left": [], "variables": [], "handler kept": True}
    assert support.metrics(tmp_path / "run", "step") == [1, 2]
