import contextlib
import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import urllib.request

import psutil
import pytest

from embodia.errors import InputError
from embodia.platform import tracking
from embodia.platform.tracking import mlflow_store
from tests import support


def history(name, key):
    client, experiment = mlflow_store.open_store()
    (run,) = client.search_runs([experiment], f"run_name = '{name}'")
    return run, [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, key)]


@pytest.fixture
def home(monkeypatch, tmp_path):
    """With a copy of the tests' store, which is quicker than making one."""
    mlflow_store.open_store()
    shutil.copy(mlflow_store.database(), tmp_path)
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path))
    return tmp_path


def test_what_could_not_be_sent_arrives_with_the_next_command(monkeypatch, home):
    def down(*_, **__):
        raise ConnectionError

    with monkeypatch.context() as patch:
        patch.setattr(type(mlflow_store.open_store()[0]), "log_batch", down)
        with tracking.run("outage", {"seed": 3}) as run:
            run.log_metrics([(1, {"success@10": 0.5}), (2, {"success@10": None})])
    assert history("outage", "success-10")[1] == []
    with tracking.run("next", {}):
        pass
    run, points = history("outage", "success-10")
    assert (points, run.data.params, run.info.status) == ([(1, 0.5)], {"seed": "3"}, "FINISHED")
    assert list(home.glob("mlflow-outbox/*/*")) == []


def test_a_deleted_run_does_not_hold_up_the_next():
    with tracking.run("deleted", {}) as run:
        mlflow_store.open_store()[0].delete_run(run.id)
        run.log_metrics([(1, {"loss": 1})])
        with tracking.run("its child", {}) as child:
            child.log_metrics([(1, {"loss": 2})])
    assert history("its child", "loss")[1] == [(1, 2)]


def test_runs_go_to_the_experiment_that_mlflows_variable_names_and_share_their_models(home, monkeypatch):
    (home / "note.txt").write_text("hello")
    with tracking.run("first start", {}) as first:
        first.register("across experiments", {"identity": "a1", "location": "/runs/a/step-1"})
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "Ada's arm/folding")
    with tracking.run("resumed", {}) as resumed:
        resumed.register("across experiments", {"identity": "a1", "location": "/moved/step-1"})
        resumed.log_file(home / "note.txt")
    client = mlflow_store.import_mlflow().MlflowClient(mlflow_store.embedded_uri())
    experiments = [
        client.get_experiment(client.get_run(run.id).info.experiment_id) for run in (first, resumed)
    ]
    assert [one.name for one in experiments] == ["embodia", "Ada's arm/folding"]
    (version,) = client.search_model_versions("name = 'across-experiments'")
    assert (version.run_id, version.tags["location"]) == (first.id, "/moved/step-1")
    assert [file.read_text() for file in (home / "artifacts").rglob("note.txt")] == ["hello"]


def test_a_run_that_waited_goes_to_its_own_experiment(home, monkeypatch):
    sound = (home / "mlflow.db").read_bytes()
    (home / "mlflow.db").write_text("damaged" * 100)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    with tracking.run("kept waiting", {}):
        pass
    (home / "mlflow.db").write_bytes(sound)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "another")
    tracking.catch_up()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    assert history("kept waiting", "loss")[0].info.status == "FINISHED"


def test_a_name_that_mlflow_refuses_is_told_and_the_work_goes_on(home, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "x" * 501)
    with tracking.run("misnamed", {}):
        pass
    assert "Set MLFLOW_EXPERIMENT_NAME to another" in capsys.readouterr().err


def test_a_server_that_is_not_there_is_named(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(InputError, match="MLFLOW_TRACKING_URI"):
            mlflow_store.open_store()


@pytest.mark.parametrize(
    ("schema", "told"),
    [("451aebb31d03", "an older MLflow .* db upgrade"), ("f0f0f0f0f0f0", "a newer MLflow")],
)
def test_a_store_of_another_mlflow_is_left_as_it_is_and_the_records_wait(home, capsys, schema, told):
    store, sound = home / "mlflow.db", (home / "mlflow.db").read_bytes()
    with contextlib.closing(sqlite3.connect(store)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = ?", [schema])
        connection.execute("DROP TABLE inputs")  # MLflow would take that for a store to migrate
    other = store.read_bytes()
    with pytest.raises(InputError, match=told):
        mlflow_store.open_store()
    with tracking.run("waited", {}) as run:
        run.log_metrics([(1, {"loss": 3})])
    assert store.read_bytes() == other and told[:14] in capsys.readouterr().err
    store.write_bytes(sound)
    tracking.catch_up()
    assert history("waited", "loss")[1] == [(1, 3)]


def test_a_store_that_is_no_database_is_named(home):
    (home / "mlflow.db").write_text("damaged" * 100)
    with pytest.raises(InputError, match=r"mlflow\.db cannot be read .* move it away"):
        mlflow_store.open_store()


def test_records_of_a_newer_version_stay_and_hold_up_nothing(home, capsys):
    (newer := tracking.outboxes() / "newer").mkdir(parents=True)
    (newer / "state.json").write_text('{"version": 2}')
    (newer / "messages.jsonl").write_text('{"unheard of": 1}\n')
    with tracking.run("after newer", {}) as run:
        run.log_metrics([(1, {"loss": 4})])
    assert history("after newer", "loss")[1] == [(1, 4)]
    assert "format version 2" in capsys.readouterr().err and (newer / "messages.jsonl").exists()


def test_no_secret_waits_in_the_outbox_or_is_told(home, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hush-a-token")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hush@127.0.0.1:{unused.getsockname()[1]}")
        given = {"source": "https://me:hush@host/a?sig=hush", "simulator": {"api_key": "hush"}}
        with tracking.run("secrets", given | {"notes": ["it is hush-a-token"]}) as run:
            run.register("model", {"identity": "1", "location": given["source"]})
    waiting = "".join(file.read_text() for file in home.glob("mlflow-outbox/*/*/*"))
    assert "https://host/a" in waiting and "hush" not in waiting + capsys.readouterr().err


def test_ui_says_where_a_server_is(home):
    told = support.embodia("ui", env=os.environ | {"MLFLOW_TRACKING_URI": "https://me:hush@127.0.0.1:1"})
    assert told.returncode == 0 and "at https://127.0.0.1:1." in told.stderr


@pytest.mark.slow
def test_ui_serves_the_store_on_loopback_until_ctrl_c(home):
    with tracking.run("on show", {}) as run:
        run_id = run.id
    ui = subprocess.Popen(
        [support.EMBODIA, "ui", "--port", "0", "--json"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        url = json.loads(ui.stdout.readline())["url"].partition("/#")[0]
        assert b"MLflow" in urllib.request.urlopen(url).read()
        assert b"on show" in urllib.request.urlopen(f"{url}/api/2.0/mlflow/runs/get?run_id={run_id}").read()
        telemetry = json.load(urllib.request.urlopen(f"{url}/ajax-api/3.0/mlflow/ui-telemetry"))
        assert telemetry["disable_ui_telemetry"]
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(urllib.request.Request(url, headers={"Host": "another.example"}))
        process = psutil.Process(ui.pid)
        assert {one.laddr.ip for one in process.net_connections()} == {"127.0.0.1"}
        assert process.children() == []
        taken = support.embodia("ui", "--port", url.rpartition(":")[2])
        assert taken.returncode == 2 and "--port" in taken.stderr
        ui.send_signal(signal.SIGINT)
        assert ui.wait(60) == 130
    finally:
        ui.kill()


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
            run.log_dataset({"location": "/data/a", "fingerprint": "f1", "episodes": 2}, "training")
            for place in ("/runs/a/step-1", "/moved/step-1"):
                run.register("my recipe", {"identity": "a1", "location": place, "step": 1})
            run.register("my recipe", {"identity": "b2", "location": "s3://bucket/step-2"}, alias="best")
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
        assert [one.dataset.digest for one in found.inputs.dataset_inputs] == ["f1"]
        client = mlflow_store.open_store()[0]
        versions = client.search_model_versions("name = 'my-recipe'")
        assert sorted(one.tags["location"] for one in versions) == ["/moved/step-1", "s3://bucket/step-2"]
        assert {one.run_id for one in versions} == {found.info.run_id}
        assert client.get_model_version_by_alias("my-recipe", "best").source == "s3://bucket/step-2"
