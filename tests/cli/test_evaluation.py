"""`embodia eval` with Ray, ManiSkill and real signals."""

import contextlib
import json
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from embodia.datasets import layout
from tests import support

pytestmark = pytest.mark.slow

_SHORT = ["--episodes", 10, "--set", "simulator.steps=24", "--set", "timeout=20"]


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    from embodia.stages.record.expert import recorder

    folder = tmp_path_factory.mktemp("demonstrations")
    assert recorder("maniskill:PickCube-v1", folder / "recorded")(tuple(range(5))) == (0, 5)
    support.embodia_json("ingest", folder / "recorded", folder / "data")
    return folder / "data"


@pytest.fixture(scope="module")
def arguments(one_rank, models, demonstrations, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    support.train(
        support.job(run, models["qwen"], [demonstrations], steps=2, save_every=1, policy__execute=8)
    )
    return ["eval", run, "--suite", "pushcube", *_SHORT]


@pytest.fixture(scope="module")
def undisturbed(arguments, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    support.embodia_json(*arguments, "--out", out, "--workers", 2, "--policy-workers", 1)
    return out


def made(out):
    """The rows, every action and every video, to the last bit."""
    files = [out / "episodes.jsonl", *out.glob("actions/*/*.safetensors"), *out.glob("videos/*/*.mp4")]
    return {file.relative_to(out): file.read_bytes() for file in files}


def start(*arguments):
    words = [support.EMBODIA, *map(str, arguments), "--json"]
    return psutil.Popen(words, stdout=subprocess.PIPE, text=True)


def wait_until(condition, command):
    deadline = time.monotonic() + 600
    while not condition():
        assert command.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def stored(out):
    return (out / "episodes.jsonl").read_text().count("\n") if (out / "episodes.jsonl").exists() else 0


def simulator_of(command):
    (worker,) = [p for p in command.children(recursive=True) if p.name().startswith("ray::Host") and alive(p)]
    return worker


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):  # it may end between the two questions
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_one_worker_that_is_killed_then_stopped_changes_nothing(arguments, undisturbed, tmp_path):
    command = start(*arguments, "--out", tmp_path, "--workers", 1)
    try:
        for rows, blow in ((5, signal.SIGKILL), (10, signal.SIGSTOP)):
            wait_until(lambda rows=rows: stored(tmp_path) >= rows, command)
            time.sleep(0.4)  # into the next block
            (victim := simulator_of(command)).send_signal(blow)
        wait_until(lambda: not alive(victim), command)
        summary = json.loads(command.communicate(timeout=600)[0])
    finally:
        if command.poll() is None:
            command.terminate()
    assert summary["faults"] == {"simulator": 2, "policy": 0}
    assert summary["scores"] == json.loads((undisturbed / "results.json").read_text())["scores"]
    assert len(made(tmp_path)) >= 1 + 4 + 2
    assert made(tmp_path) == made(undisturbed)


def test_a_killed_command_resumes_to_the_same_results_and_watches_its_run(arguments, undisturbed, tmp_path):
    last = max((arguments[1] / "checkpoints").iterdir())
    hidden = last.rename(tmp_path / "not yet")
    try:
        command = start(*arguments, "--out", out := tmp_path / "out", "--workers", 1)
        wait_until(lambda: stored(out), command)
        for process in [command, *command.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        assert stored(out) == 5
        command = start(*arguments, "--out", out, "--workers", 1, "--watch")
        wait_until((out / "report.html").exists, command)
        assert stored(out) == 10
    finally:
        hidden.rename(last)
    assert command.wait(600) == 0
    assert made(out) == made(undisturbed)
    assert (out / "results.json").read_bytes() == (undisturbed / "results.json").read_bytes()


@pytest.mark.parametrize(("open_at", "successes"), [(1, 5), (-1, 0)])
def test_demonstrations_replay_unless_the_grippers_sense_is_wrong(
    demonstrations, tmp_path, open_at, successes
):
    side_file = shutil.copytree(demonstrations, tmp_path / "data") / layout.SIDE_FILE
    about = json.loads(side_file.read_text())
    about["embodiment"]["action"][1] |= {"open": open_at, "closed": -open_at}
    side_file.write_text(json.dumps(about))
    flags = ["--suite", "maniskill", "--out", tmp_path / "out", "--workers", 1]
    (score,) = support.embodia_json("eval", "--replay", tmp_path / "data", *flags)["scores"]
    assert (score["task"], score["episodes"], score["successes"]) == ("maniskill:PickCube-v1", 5, successes)


def test_a_policy_trained_on_droids_layout_runs_in_the_droid_suite(one_rank, models, tmp_path):
    support.embodia_json(
        "ingest", support.sample("made-rlds-droid-layout"), tmp_path / "data", "--card", "droid"
    )
    keys = {"steps": 1, "policy__execute": 8}
    run = support.train(support.job(tmp_path / "run", models["qwen"], [tmp_path / "data"], **keys))
    flags = ["--episodes", 1, "--set", "simulator.steps=9", "--set", "videos=0", "--workers", 1]
    support.embodia_json("eval", run, "--suite", "maniskill-droid", "--out", tmp_path / "out", *flags)
    rows = list(map(json.loads, (tmp_path / "out/episodes.jsonl").read_text().splitlines()))
    assert [(row["steps"], row["invalid_action"]) for row in rows] == [(9, False)] * 4
