import contextlib
import os
import socket
import subprocess
import sys
import urllib.request

import psutil
import pytest

from embodia.errors import InputError
from embodia.platform import tracking
from tests import support


def history(name, key):
    client, experiment = tracking.open_store()
    (run,) = client.search_runs([experiment], f"run_name = '{name}'")
    return run, [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, key)]


def test_what_could_not_be_sent_arrives_with_the_next_command(monkeypatch, tmp_path):
    def down(*_, **__):
        raise ConnectionError

    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(type(tracking.open_store()[0]), "log_batch", down)
        with tracking.run("outage", {"seed": 3}) as run:
            run.log_metrics([(1, {"success@10": 0.5}), (2, {"success@10": None})])
    assert history("outage", "success-10")[1] == []
    with tracking.run("next", {}):
        pass
    run, points = history("outage", "success-10")
    assert (points, run.data.params, run.info.status) == ([(1, 0.5)], {"seed": "3"}, "FINISHED")
    assert list(tmp_path.glob("mlflow-outbox/*/*")) == []


def test_a_deleted_run_does_not_hold_up_the_next():
    with tracking.run("deleted", {}) as run:
        tracking.open_store()[0].delete_run(run.id)
        run.log_metrics([(1, {"loss": 1})])
        with tracking.run("its child", {}) as child:
            child.log_metrics([(1, {"loss": 2})])
    assert history("its child", "loss")[1] == [(1, 2)]


def test_a_server_that_is_not_there_is_named(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(InputError, match="MLFLOW_TRACKING_URI"):
            tracking.open_store()


@pytest.mark.slow
def test_a_real_server_that_starts_late_gets_everything(monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url := f"http://127.0.0.1:{port}")
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path))
    (tmp_path / "note.txt").write_text("hello")

    def answers():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"{url}/health").status == 200

    with contextlib.ExitStack() as stack:
        with tracking.run("late", {"seed": 1}) as run:
            run.log_metrics([(1, {"loss": 2.0})])
            run.log_file(tmp_path / "note.txt")
            assert run.id is None
            path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # noqa: PTH120
            variables = os.environ | {"PATH": path, "PORT": str(port), "WORKERS": "1"}
            server = subprocess.Popen(
                [support.ROOT / "platform/mlflow-server.sh", tmp_path / "store"], env=variables
            )
            stack.callback(lambda: [p.kill() for p in [*psutil.Process(server.pid).children(True), server]])
            support.wait_until(answers, server)
            run.log_metrics([(2, {"loss": 1.0})])
        found, points = history("late", "loss")
        assert (points, found.info.status) == ([(1, 2.0), (2, 1.0)], "FINISHED")
        assert [file.read_text() for file in (tmp_path / "store").rglob("note.txt")] == ["hello"]
