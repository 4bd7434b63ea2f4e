import socket

import pytest

from embodia.errors import InputError
from embodia.platform import tracking


def test_points_that_could_not_be_sent_arrive_later(monkeypatch):
    def down(*_, **__):
        raise ConnectionError

    with tracking.run("outage", {}) as run, monkeypatch.context() as patch:
        patch.setattr(run.client, "log_batch", down)
        run.log_metrics([(1, {"success@10": 0.5}), (2, {"success@10": None})])
    assert [(point.step, point.value) for point in run.client.get_metric_history(run.id, "success-10")] == [
        (1, 0.5)
    ]


def test_a_server_that_is_not_there_is_bad_input(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(InputError, match="MLFLOW_TRACKING_URI"):
            tracking.open_store()
