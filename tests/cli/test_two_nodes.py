"""The whole pipeline on a Ray cluster of two nodes."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import yaml

from embodia import checkpoints
from tests import nodes, s3, support

pytestmark = pytest.mark.slow

RECIPE = {"compile": False, "batch": 4, "save_untrained": False, "held_out_windows": 2}
RECIPE |= {"optimizer": {"lr": 1e-4, "decay_steps": 100_000}}
SERVE_S3 = """
import json, pathlib, sys, tests.s3
with tests.s3.serving(pathlib.Path(sys.argv[1]), sys.argv[2]) as variables:
    print(json.dumps(variables), flush=True)
    sys.stdin.read()
"""
STORE = "import sys; from embodia.platform.storage.files import location; path = location(sys.argv[1]); "


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with nodes.two_nodes() as (head, other):
        server = None
        if s3.WEED.exists():
            arguments = [sys.executable, "-c", SERVE_S3, tmp_path_factory.mktemp("s3"), head.address]
            server = head.popen(*arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            head.variables |= json.loads(server.stdout.readline())
        head.start_ray()
        other.start_ray()
        yield head, other
        if server:
            server.communicate()


@pytest.fixture(scope="module")
def recordings(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    cluster[0].run(support.EMBODIA, "record", "maniskill:PushCube-v1", folder, "--episodes", 4)
    return folder


def pipeline(folder, source, out, **recipe):
    stages = {
        "data": {"pushes": {"source": str(source)}},
        "train": {"recipe": "tiny", "set": RECIPE | recipe},
        "cluster": {"nodes": 2, "gpus_per_node": 1},
        "eval": {"suite": "pushcube", "set": {"episodes": 2, "videos": 1}},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(stages))
    return support.EMBODIA, "run", folder / "job.yaml", "--out", out, "--json"


def test_from_ingest_to_evaluation_in_s3(cluster, recordings, tmp_path):
    s3.require()
    head, bucket = cluster[0], f"s3://{s3.BUCKET}"

    def read(name):
        return head.run(sys.executable, "-c", STORE + "print(path.read_text())", f"{bucket}/out/{name}")

    upload = STORE + "[(path / f.name).write_bytes(f.read_bytes()) for f in map(location, sys.argv[2:])]"
    head.run(sys.executable, "-c", upload, f"{bucket}/recordings", *recordings.glob("trajectory*"))
    printed = head.run(*pipeline(tmp_path, f"{bucket}/recordings", f"{bucket}/out", steps=4, save_every=2))
    assert [stage["out"] for stage in json.loads(printed)["stages"]] == [
        f"{bucket}/out/{stage}" for stage in ("ingest", "train", "eval")
    ]
    started = json.loads(read("train/events.jsonl").splitlines()[0])
    assert (started["ranks"], len(started["hosts"])) == (2, 2)
    scores = json.loads(read("eval/results.json"))["scores"]
    assert sorted((score["step"], score["episodes"]) for score in scores) == [(2, 2), (4, 2)]


def test_a_run_outlives_a_node_takes_it_back_and_saves_on_sigterm(cluster, recordings, tmp_path):
    (head, other), run = cluster, tmp_path / "out/train"
    command = head.popen(
        *pipeline(tmp_path, recordings, run.parent, steps=100_000, save_every=40), stdout=subprocess.PIPE
    )
    support.wait_until(lambda: checkpoints.folders(run), command)
    other.kill()
    support.wait_until(lambda: len(support.events(run, "first_step")) == 2, command)
    other.start_ray()
    support.wait_until(lambda: len(support.events(run, "first_step")) == 3, command)
    command.send_signal(signal.SIGTERM)
    assert (command.communicate(timeout=120)[0], command.returncode) == ("", 130)

    assert [start["ranks"] for start in support.events(run, "started")] == [2, 1, 2]
    assert len(support.events(run, "failure")) == 1
    assert support.events(run, "first_step")[1]["seconds_to_recover"] > 0
    steps = checkpoints.of_run(run)[-1].step
    assert support.metrics(run, "step") == list(range(1, steps + 1))
    calm = ["--data", run.parent / "ingest", "--out", tmp_path / "calm", "--steps", steps]
    keys = [f"--set={key}={json.dumps(value)}" for key, value in RECIPE.items() if key != "optimizer"]
    keys += ["--set=optimizer.lr=0.0001", "--set=optimizer.decay_steps=100000"]
    support.embodia_json("train", "tiny", *calm, *keys)
    np.testing.assert_allclose(support.metrics(run), support.metrics(tmp_path / "calm"), rtol=1e-4)

    for checkpoint in checkpoints.folders(run)[:-1]:
        checkpoint.rename(tmp_path / checkpoint.name)
    suite = ["--suite", "pushcube", "--episodes", "2", "--out", tmp_path / "eval", "--json"]
    (score,) = json.loads(head.run(support.EMBODIA, "eval", run, *suite))["scores"]
    assert (score["step"], score["episodes"]) == (steps, 2)
