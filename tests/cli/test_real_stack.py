"""The installed command, with Ray, FSDP2, ManiSkill and MLflow, and nothing mocked."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests import installing, support
from tests.eval.test_on_data import joint_errors_by_script

# The only host: loopback, and a second address with a default route to nowhere, which a program could pick.
NAMESPACE = """
ip link set lo up
ip link add inside type veth peer name nowhere
ip address add 192.0.2.2/24 dev inside
ip link set inside up && ip link set nowhere up
ip route add default via 192.0.2.1
exec "$@"
"""


def isolation(trace):
    """A prefix that traces a command's sockets in a network namespace, or None where that cannot be done."""
    unshare = [
        "unshare",
        "--net",
        *(["--map-root-user"] if os.geteuid() else []),
        "sh",
        "-ec",
        NAMESPACE,
        "sh",
    ]
    prefix = [
        *unshare,
        "strace",
        "-f",
        "--seccomp-bpf",
        "-yy",
        "-o",
        trace,
        "-e",
        "trace=bind,listen,connect,sendto,sendmsg,sendmmsg",
    ]
    if (
        all(map(shutil.which, ("unshare", "ip", "strace")))
        and subprocess.run([*prefix, "true"], check=False).returncode == 0
    ):
        return prefix
    return None


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a short run [1]")
    arguments = [
        "run",
        "demo",
        "--out",
        folder / "out",
        *(word for key in support.SHORT_DEMO for word in ("--set", key)),
    ]
    environment, prefix = os.environ | {"EMBODIA_HOME": str(folder / "my home")}, isolation(folder / "trace")
    command = [*(prefix or []), support.EMBODIA, *arguments, "--json"]
    finished = subprocess.run(
        command, env=environment, cwd=folder, capture_output=True, text=True, timeout=900, check=False
    )
    assert finished.returncode == 0, finished.stderr
    return SimpleNamespace(
        out=folder / "out",
        home=folder / "my home",
        trace=prefix and (folder / "trace").read_text(),
        stages=json.loads(finished.stdout)["stages"],
        messages=finished.stderr,
        again=lambda: support.embodia_json(*arguments, env=environment),
    )


def test_every_stage_leaves_its_output(short):
    names = ["record", "ingest", "train", "eval"]
    assert short.stages == [{"name": name, "out": str(short.out / name), "reused": False} for name in names]
    assert "over 2 " in short.messages
    assert support.metrics(short.out / "train", "step") == [1, 2, 3, 4, 5, 6]
    summary = json.loads((short.out / "eval/results.json").read_text())
    assert [(score["step"], score["episodes"]) for score in summary["scores"]] == [(0, 2), (3, 2), (6, 2)]
    page = (short.out / "eval/report.html").read_text()
    assert (page.count("data:video/mp4"), page.count("data:image/svg+xml")) == (3, 2)


def test_mlflow_holds_one_linked_run(short, monkeypatch):
    from embodia.platform.tracking import mlflow_store

    monkeypatch.setenv("EMBODIA_HOME", str(short.home))
    client, experiment = mlflow_store.open_store()
    assert (short.home / "mlflow.db").exists()
    runs = {run.info.run_name: run for run in client.search_runs([experiment])}
    parent = runs.pop("out").info.run_id
    assert {name: run.data.tags["mlflow.parentRunId"] for name, run in runs.items()} == dict.fromkeys(
        ["record", "ingest", "out/train", "eval"], parent
    )
    assert runs["out/train"].data.params["policy.chunk"] == "8"
    curve = client.get_metric_history(runs["out/train"].info.run_id, "loss")
    assert [point.value for point in sorted(curve, key=lambda p: p.step)] == support.metrics(
        short.out / "train"
    )
    assert len(client.get_metric_history(runs["eval"].info.run_id, "success/maniskill-PushCube-v1")) == 3


def test_it_listens_on_loopback_and_contacts_nothing_else(short):
    if not short.trace:
        pytest.skip("this needs strace, ip and the right to make a network namespace")

    def outside(address):
        parsed = ipaddress.ip_address(address)
        return not (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback

    listening = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?([\da-f.:]+?)\]?:\d+\]>", short.trace)
    contacts = re.findall(
        r'(?:connect|send\w+)\(.*?port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', short.trace
    )
    assert len(listening) == len(re.findall(r"listen\(\d+<TCP", short.trace)) > 5
    assert len(contacts) > 5
    assert list(filter(outside, listening)) == []
    assert [(address, port) for port, address in contacts if outside(address) or port == "53"] == []


def test_a_second_run_finds_everything_done_and_starts_no_cluster(short):
    sessions = (short.home / "ray-logs").stat().st_mtime_ns  # every private cluster replaces this folder
    assert [stage["reused"] for stage in short.again()["stages"]] == [True] * 4
    assert (short.home / "ray-logs").stat().st_mtime_ns == sessions


@pytest.mark.slow
def test_workers_find_the_users_hub_token_and_cache(tmp_path):
    program = """
from embodia.platform import cluster
def look():
    import huggingface_hub
    return huggingface_hub.get_token(), huggingface_hub.constants.HF_HUB_CACHE
ray = cluster.connect()
print(*ray.get(ray.remote(look).remote()))
cluster.disconnect()
"""
    (tmp_path / ".cache/huggingface").mkdir(parents=True)
    (tmp_path / ".cache/huggingface/token").write_text("not-a-real-token")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "XDG_"))} | {
        "HOME": str(tmp_path)
    }
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.split() == ["not-a-real-token", str(tmp_path / ".cache/huggingface/hub")]


def interrupt(arguments, when):
    """Sends Ctrl-C as a terminal does. Returns the exit status, stderr and the processes that are left."""
    mark = uuid.uuid4().hex
    command = subprocess.Popen(
        [support.EMBODIA, *map(str, arguments)],
        env=os.environ | {"EMBODIA_TEST": mark},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    seen, deadline = set(), time.monotonic() + 300
    while not when(seen):
        assert command.poll() is None and time.monotonic() < deadline
        time.sleep(0.2)
        seen.update(psutil.Process(command.pid).children(recursive=True))
    os.killpg(command.pid, signal.SIGINT)
    messages, left = command.communicate(timeout=60)[1], []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.status() != "zombie" and (
                process in seen or process.environ().get("EMBODIA_TEST") == mark
            ):
                left.append(process.cmdline())
                process.kill()
    return command.returncode, messages, left


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["training", "starting"])
def test_ctrl_c_leaves_no_process_behind(droid, tmp_path, moment):
    def now(seen):
        metrics = tmp_path / "metrics.jsonl"
        return len(seen) > 2 if moment == "starting" else metrics.exists() and metrics.stat().st_size > 0

    arguments = [
        "train",
        "tiny",
        "--data",
        droid,
        "--out",
        tmp_path,
        "--workers",
        2,
        "--set",
        "compile=false",
    ]
    status, messages, left = interrupt(arguments, now)
    assert (status, left) == (130, [])
    assert "Traceback" not in messages


@pytest.mark.slow
def test_ctrl_c_during_an_evaluation_leaves_no_process_behind(short, tmp_path):
    arguments = ["eval", short.out / "train", "--suite", "pushcube", "--out", tmp_path, "--workers", 1]
    status, messages, left = interrupt(arguments, lambda _: (tmp_path / "log.jsonl").exists())
    assert (status, left) == (130, [])
    assert "Traceback" not in messages


@pytest.mark.slow
def test_real_recordings_train_compiled_and_sharded(tmp_path):
    support.embodia_json("ingest", support.sample("rlds-bridge"), tmp_path / "data", "--card", "bridge")
    support.embodia_json(
        "train",
        "tiny",
        "--data",
        tmp_path / "data",
        "--out",
        tmp_path / "run",
        "--workers",
        2,
        "--steps",
        200,
    )
    started = json.loads((tmp_path / "run/events.jsonl").read_text().splitlines()[0])
    assert (started["ranks"], started["compiled"]) == (2, True)
    losses = support.metrics(tmp_path / "run")
    assert np.mean(losses[-20:]) < 0.5 * np.mean(losses[:5])


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """As a user gets it: from a wheel, outside the checkout."""
    folder = tmp_path_factory.mktemp("demo")
    wheel = installing.wheel(folder / "dist")
    embodia = installing.install(folder / "env", f"embodia[sim] @ {wheel.as_uri()}")
    subprocess.run([embodia, "run", "demo"], cwd=folder, env=installing.as_a_user(), check=True)
    return folder / "runs/demo"


@pytest.mark.slow
def test_the_demo_keeps_its_score_with_compressed_gradients(demo, tmp_path):
    nodes = ["--nodes", 2, "--gpus-per-node", 1, "--set", "compress_gradients=true"]
    run = support.embodia_json("train", "tiny", "--data", demo / "ingest", "--out", tmp_path / "run", *nodes)
    assert support.events(tmp_path / "run", "started")[0]["layout"]["compressed"]
    scored = support.embodia_json(
        "eval", run["checkpoints"][-1], "--suite", "pushcube", "--out", tmp_path / "eval"
    )
    assert scored["scores"][0]["successes"] >= 0.85 * 50


@pytest.mark.slow
def test_the_demo_learns_to_push_the_cube(demo):
    untrained, *_, last = json.loads((demo / "eval/results.json").read_text())["scores"]
    assert (untrained["step"], untrained["episodes"], last["episodes"]) == (0, 50, 50)
    assert untrained["successes"] <= 0.4 * 50
    assert last["successes"] >= 0.85 * 50


@pytest.mark.slow
def test_the_demo_is_ranked_without_its_simulator_and_a_script_agrees(demo, tmp_path):
    summary = support.embodia_json("eval", demo / "train", "--data", demo / "ingest", "--out", tmp_path)
    untrained = summary["scores"][-1]
    assert (untrained["step"], untrained["verdict"]) == (0, "worse")
    for score in summary["scores"]:
        expected = joint_errors_by_script(score["checkpoint"], demo / "ingest", summary["episodes"])
        np.testing.assert_allclose(score["joint_errors"], expected, rtol=1e-3)


@pytest.mark.slow
def test_act_learns_to_push_the_cube_and_is_ranked_with_cosmos3(demo, tmp_path):
    support.embodia_json("train", "act", "--data", demo / "ingest", "--out", tmp_path / "run")
    act = support.embodia_json("export", tmp_path / "run", tmp_path / "act")["out"]
    cosmos3 = str(max((demo / "train/checkpoints").iterdir()))
    scored = support.embodia_json("eval", act, cosmos3, "--suite", "pushcube", "--out", tmp_path / "eval")
    successes = {score["checkpoint"]: score["successes"] for score in scored["scores"]}
    assert successes.keys() == {act, cosmos3}
    assert successes[act] >= 0.7 * 50


@pytest.mark.slow
def test_rdt_learns_to_push_the_cube(demo, tmp_path):
    support.embodia_json("train", "rdt-tiny", "--data", demo / "ingest", "--out", tmp_path / "run")
    rdt = support.embodia_json("export", tmp_path / "run", tmp_path / "rdt")["out"]
    [score] = support.embodia_json("eval", rdt, "--suite", "pushcube", "--out", tmp_path / "eval")["scores"]
    assert score["episodes"] == 50
    assert score["successes"] >= 25


@pytest.mark.slow
def test_diffusion_trains_and_evaluates(demo, tmp_path):
    support.embodia_json(
        "train", "diffusion", "--data", demo / "ingest", "--out", tmp_path / "run", "--steps", 20
    )
    first, last = support.metrics(tmp_path / "run", "held_out_loss")
    assert last < first
    arguments = ["--suite", "pushcube", "--episodes", 2, "--out", tmp_path / "eval"]
    assert support.embodia_json("eval", tmp_path / "run", *arguments)["scores"][0]["episodes"] == 2
