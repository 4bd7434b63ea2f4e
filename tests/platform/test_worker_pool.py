"""Each pool runs in a program of its own, so that no cluster outlives it."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

_EACH_KIND_OF_FAULT = """
import json, os, subprocess, sys, time, psutil
from pathlib import Path
from embodia.platform import cluster
from embodia.platform.cluster.worker_pool import SERVICE, WORKER, Fault, WorkerPool, expect

folder = Path(sys.argv[1])

def first_time(name):
    return not (folder / name).exists() and (folder / name).write_text("1")

def work(job, ask):
    expect(WORKER, 1)
    if job == "hangs" and first_time(job):
        (folder / "child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)
    if job == "raises":
        raise ValueError("always")
    expect(SERVICE, 60)
    return ask(job)

def serve(job):
    if job == "kills the service" and first_time(job):
        os._exit(1)
    return job.upper()

pool = WorkerPool(lambda: work, 1, lambda: serve, 1, patience=30, environment={})
answers = list(pool.run(["fine", "hangs", "kills the service", "raises"], lambda job: job))
answers.sort(key=lambda pair: pair[0])
pool.close()
child = int((folder / "child").read_text())
left = psutil.pid_exists(child) and psutil.Process(child).status() != "zombie"
print(json.dumps([left, [[a.part, a.final] if isinstance(a, Fault) else a for _, a in answers]]))
cluster.disconnect()
"""
_ERRORS = """
from contextlib import closing
from embodia.errors import Unfinished
from embodia.platform import cluster
from embodia.platform.cluster.worker_pool import SERVICE, WorkerPool, expect

def work(job, ask):
    expect(SERVICE, 60)
    return ask(job)

def policy_with_a_bug(job):
    return {}[job]

def import_that_fails():
    import a_plugin_that_the_worker_lacks

class NeedsAPlugin:
    def __reduce__(self):
        return import_that_fails, ()

for job in ("key", NeedsAPlugin()):
    with closing(WorkerPool(lambda: work, 1, lambda: policy_with_a_bug, 1, patience=30)) as pool:
        try:
            list(pool.results([job], lambda _: "It failed"))
        except Unfinished as error:
            print(error)
cluster.disconnect()
"""
_NO_GPU = """
import os, time
from contextlib import closing
from embodia.platform import cluster
from embodia.platform.cluster import worker_pool
from embodia.platform.cluster.background import BackgroundPool

os.environ["CUDA_VISIBLE_DEVICES"] = ""
worker_pool._SECONDS_BEFORE_NOTICE = 1
pool = worker_pool.WorkerPool(lambda: str, 1, patience=30, beside_ranks=1)
with closing(BackgroundPool(pool, key=lambda _: None)) as jobs:
    result = jobs.submit("a job")
    jobs.wait([result], 5)
    print(result.done(), list(jobs.notices()))
cluster.disconnect()
"""
_SURVIVOR = """
import sys, threading, time
from pathlib import Path
from embodia.platform import cluster
from embodia.platform.cluster.worker_pool import WorkerPool
from embodia.platform.storage.output import claim

out = Path(sys.argv[1])

def write_for_ever(job):
    while True:
        with (out / "work").open("a") as file:
            file.write(".")
        time.sleep(0.01)

with claim(out, "eval", {}):
    pool = WorkerPool(lambda: write_for_ever, 1, patience=30)
    threading.Thread(target=lambda: next(pool.run([1])), daemon=True).start()
    while not (out / "work").exists():
        time.sleep(0.1)
with claim(out, "eval", {}):  # as on a shared cluster, Ray has not ended the first command's worker
    written = (out / "work").read_text()
    time.sleep(2)
    print((out / "work").read_text() == written)
cluster.disconnect()
"""


def run(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    return finished


def test_each_kind_of_fault_is_put_down_to_its_part_and_retried(tmp_path):
    finished = run(_EACH_KIND_OF_FAULT, tmp_path)
    child_is_left, answers = json.loads(finished.stdout)
    assert not child_is_left
    assert answers == [
        "FINE",
        ["worker", False],
        "HANGS",
        ["service", False],
        "KILLS THE SERVICE",
        *[["worker", False]] * 2,
        ["worker", True],
    ]
    assert finished.stderr.count("A worker died") <= 1, finished.stderr  # only the service died by itself


def test_an_error_in_a_service_or_in_unpickling_a_job_is_shown_once():
    finished = run(_ERRORS)
    in_service, in_unpickling = finished.stdout.splitlines()
    assert in_service == "It failed: KeyError: 'key'. Repeat the command to go on."
    assert "No module named 'a_plugin_that_the_worker_lacks'" in in_unpickling
    messages = finished.stderr
    assert (messages.count("in policy_with_a_bug"), messages.count("in import_that_fails")) == (1, 1), (
        messages
    )
    assert messages.count("Trying again.") == 4 and "A worker died" not in messages, messages


def test_a_pool_in_the_background_tells_its_owner_once_that_it_waits_for_a_gpu():
    assert run(_NO_GPU).stdout == "False ['The workers wait for the cluster to have a free core or GPU.']\n"


def test_a_worker_stops_writing_before_the_next_command_starts(tmp_path):
    assert run(_SURVIVOR, tmp_path).stdout == "True\n"
