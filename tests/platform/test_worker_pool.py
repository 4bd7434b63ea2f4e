"""In a process of its own, so that no cluster outlives it."""

import json
import subprocess
import sys

import pytest

_PROGRAM = """
import json, os, subprocess, sys, time, psutil
from pathlib import Path
from embodia.platform import cluster, crew

folder = Path(sys.argv[1])

def first_time(name):
    return not (folder / name).exists() and (folder / name).write_text("1")

def work(job, ask):
    crew.expect(crew.WORKER, 1)
    if job == "hangs" and first_time(job):
        (folder / "child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)
    if job == "raises":
        raise ValueError("always")
    crew.expect(crew.SERVICE, 60)
    return ask(job)

def serve(job):
    if job == "kills the service" and first_time(job):
        os._exit(1)
    return job.upper()

workers = crew.Crew(lambda: work, 1, lambda: serve, 1, patience=30, environment={})
found = list(workers.run(["fine", "hangs", "kills the service", "raises"], lambda job: job))
found.sort(key=lambda pair: pair[0])
workers.close()
child = int((folder / "child").read_text())
left = psutil.pid_exists(child) and psutil.Process(child).status() != "zombie"
print(json.dumps([left, [[a.part, a.final] if isinstance(a, crew.Fault) else a for _, a in found]]))
cluster.disconnect()
"""


@pytest.mark.slow
def test_each_kind_of_fault_is_put_down_to_its_part_and_retried(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", _PROGRAM, tmp_path], text=True, timeout=600)
    child_is_left, answers = json.loads(printed)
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
