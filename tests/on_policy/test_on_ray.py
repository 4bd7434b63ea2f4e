"""Reinforcement learning with real rollout workers: kills and hangs, and the traffic on two nodes."""

import json
import re
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest

from embodia import checkpoints
from tests import nodes, support

pytestmark = pytest.mark.slow


def command(toys, suite, out, *more):
    arguments = [
        toys / "recipe.yaml",
        "--model",
        toys / "model",
        "--suite",
        suite,
        "--out",
        out,
        "--json",
        *more,
    ]
    return [support.EMBODIA, "reinforce", *map(str, arguments)]


def blocks(folder):
    lines = (folder / "blocks.jsonl").read_text().split("\n")[:-1]
    return list(map(json.loads, lines))


def notices(run):
    return [event["message"] for event in support.events(run, "notice")]


def wait_for_another_checkpoint(run, process):
    saved = len(checkpoints.folders(run))
    support.wait_until(lambda: len(checkpoints.folders(run)) > saved, process)


def test_a_run_outlives_a_hung_worker_a_killed_one_and_its_own_kill(toys, suite, tmp_path):
    run = tmp_path / "run"
    keys = [
        "--rollout-workers",
        2,
        "--set=save_every=20",
        "--set=suite.timeout=8",
        "--set=objective.kl_limit=9",
    ]
    same_command = command(toys, suite, run, "--steps", 400, *keys)
    with subprocess.Popen(same_command) as process:
        try:
            wait_for_another_checkpoint(run, process)
            (tmp_path / "hang").touch()
            support.wait_until(lambda: notices(run), process)
            wait_for_another_checkpoint(run, process)
            psutil.Process(blocks(tmp_path)[-1]["pid"]).kill()
            support.wait_until(lambda: len(notices(run)) == 2, process)
            wait_for_another_checkpoint(run, process)
        finally:
            process.kill()
    assert "it hung" in notices(run)[0] and "its process died" in notices(run)[1]
    workers = {block["pid"] for block in blocks(tmp_path)}

    finished = subprocess.run(same_command, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout)["step"] == 400
    assert support.events(run, "started")[1]["step"] >= 40
    assert support.metrics(run, "step") == list(range(1, 401))
    assert support.metrics(run, "episodes") == [8 * number for number in support.metrics(run, "round")]
    assert not any(map(psutil.pid_exists, workers))


def test_a_simulator_that_keeps_failing_ends_the_run_with_its_last_step_saved(toys, suite, tmp_path):
    run = tmp_path / "run"
    arguments = command(toys, suite, run, "--steps", 100_000, "--rollout-workers", 1)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            support.wait_until(
                lambda: (run / "events.jsonl").exists() and support.events(run, "first_step"), process
            )
            (tmp_path / "fail").touch()
            _, messages = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 1
    assert "The simulator keeps failing in watched:target: RuntimeError: The arm fell off" in messages
    assert checkpoints.of_run(run)[-1].step == support.metrics(run, "step")[-1]


def traffic(node, arguments):
    """Run a command. Return the bytes on its own process's sockets, and those on its node's link."""

    def on_link():
        fields = node.run("grep", "wire:", "/proc/net/dev").split()
        return int(fields[1]) + int(fields[9])

    before = on_link()
    process = node.popen(*arguments, stdout=subprocess.DEVNULL)
    by_connection = Counter()
    while process.poll() is None:
        for line in node.run("ss", "--tcp", "--info", "--processes", "--oneline", "--numeric").splitlines():
            if f"pid={process.pid}," in line:
                counts = re.findall(r"bytes_(?:sent|received):(\d+)", line)
                by_connection[tuple(line.split()[3:5])] = sum(map(int, counts))
        time.sleep(0.5)
    assert process.returncode == 0
    return by_connection.total(), on_link() - before


def test_on_two_nodes_the_launchers_traffic_does_not_grow_with_the_pictures(toys, suite, tmp_path):
    keys = ["--nodes", 2, "--gpus-per-node", 1, "--steps", 24, "--set=rollout.eval_episodes=2"]
    launcher, link = {}, {}
    with nodes.two_nodes() as (head, other):
        head.start_ray()
        other.start_ray()
        for side in (8, 256):
            arguments = command(
                toys, suite, tmp_path / str(side), *keys, f"--set=suite.simulator.side={side}"
            )
            launcher[side], link[side] = traffic(head, arguments)
    print(f"launcher: {launcher}, link: {link}")
    assert len({block["network"] for block in blocks(tmp_path)}) == 2
    assert support.events(tmp_path / "256", "started")[0]["ranks"] == 2
    assert support.metrics(tmp_path / "8", "loss") == pytest.approx(support.metrics(tmp_path / "256", "loss"))
    one_block = 4 * 10 * 256 * 256 * 3  # four episodes of ten decisions
    assert link[256] - link[8] > 2 * one_block
    assert launcher[8] > 0 and launcher[256] - launcher[8] < one_block / 8


# A policy worker is what a GPU gets. This program has one on a CPU, and counts Ray's objects at each round.
_WITH_A_POLICY_WORKER = """
import json, sys
from embodia.platform import cluster
from embodia.stages.reinforce import Reinforce
from embodia.training.on_policy import collector

start_pool, order_round, counts = collector.start_pool, collector.Collector.order_round, []

def counting(*arguments):
    from ray._private.worker import global_worker
    counts.append(len(global_worker.core_worker.get_all_reference_counts()))
    return order_round(*arguments)

collector.start_pool = lambda *given, **options: start_pool(*given, **options | {"policy_workers": 1})
collector.Collector.order_round = counting
recipe, model, suite, out = sys.argv[1:]
keys = {"steps": 160, "rollout.overlap": False}
Reinforce(recipe, model, suite, rollout_workers=2, overrides=keys).run(out)
cluster.disconnect()
print(json.dumps(counts))
"""


def test_a_shared_policy_worker_follows_the_weights_and_old_ones_are_freed(toys, suite, tmp_path):
    arguments = [toys / "recipe.yaml", toys / "model", suite, tmp_path / "run"]
    program = [sys.executable, "-c", _WITH_A_POLICY_WORKER, *arguments]
    finished = subprocess.run(program, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    references = json.loads(finished.stdout)
    assert len(references) >= 20 and references[-1] < references[3] + 10
    assert max(support.metrics(tmp_path / "run", "rollout_kl")) < 1e-6
