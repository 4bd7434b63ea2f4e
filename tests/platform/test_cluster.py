"""Real starts of Ray fail here, each under a driver of its own."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from tests import nodes, support

_RUN_A_TASK = """
from embodia.platform import cluster
try:
    ray = cluster.connect()
    print(ray.get(ray.remote(lambda: 6 * 7).remote()))
finally:
    cluster.disconnect()
"""


def driver(home, *command, **variables):
    environment = os.environ | {"EMBODIA_HOME": str(home), **variables}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def processes_with(home):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("EMBODIA_HOME") == str(home):
                found.append(process)
    return found


def test_a_start_that_always_times_out_ends_in_one_message(droid, tmp_path):
    ingest = (support.EMBODIA, "ingest", droid, tmp_path / "data", "--workers", "2")
    # With an unknown storage, the head never announces its port, however long the driver is held up.
    process = driver(tmp_path, *ingest, RAY_gcs_server_port_wait_time_s="1", RAY_gcs_storage="unknown")
    printed, messages = process.communicate(timeout=240)
    *tries, last = messages.splitlines()
    assert (process.returncode, printed) == (1, ""), messages
    assert tries == [f"Ray did not start. Trying again ({number} of 3)." for number in (2, 3)]
    assert last.startswith("error: Ray did not start in 3 tries (") and "Timed out" in last
    assert str(tmp_path / "ray-logs") in last and (tmp_path / "ray-logs").is_dir()
    assert processes_with(tmp_path) == []


@pytest.mark.slow
def test_a_node_that_is_too_slow_once_is_started_again(tmp_path):
    with driver(tmp_path, sys.executable, "-c", _RUN_A_TASK) as process:
        stalled = None
        while stalled is None and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(process.pid).children()
                stalled = next((child for child in children if child.name() == "raylet"), None)
        stalled.suspend()
        printed, messages = process.communicate(timeout=400)
    assert (process.returncode, printed) == (0, "42\n"), messages
    assert messages == "Ray did not start. Trying again (2 of 3).\n"
    assert processes_with(tmp_path) == []


@pytest.mark.slow
def test_a_cluster_that_refuses_our_token_is_not_called_absent():
    with nodes.two_nodes() as (head, _):
        head.start_ray()
        head.variables = head.variables | {"RAY_AUTH_TOKEN": "0" * 64}
        process = head.popen(sys.executable, "-c", _RUN_A_TASK, stderr=subprocess.PIPE)
        messages = process.communicate(timeout=400)[1]
    assert "asks for its token. Set RAY_AUTH_TOKEN" in messages.splitlines()[-1], messages
