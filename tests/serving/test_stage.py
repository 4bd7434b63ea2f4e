"""`embodia.serve` with a trained policy, in this process."""

import threading

import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy

import embodia
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION
from embodia.errors import InputError
from embodia.policies.cosmos3.policy import Cosmos3Policy
from tests.robots import DROID

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # openpi's use of websockets


def test_a_served_policy_is_limited_and_warmed_up_on_the_thread_that_answers(
    trained, droid, monkeypatch, capsys
):
    threads = []
    predict = Cosmos3Policy.predict_chunks

    def noting_thread(*arguments):
        threads.append(threading.get_ident())
        return 1000 * predict(*arguments)

    monkeypatch.setattr(Cosmos3Policy, "predict_chunks", noting_thread)
    stop = threading.Event()
    recorded = Dataset(droid).rows[ACTION]
    request = {f"observation/{camera.name}": np.full((54, 96, 3), 99, np.uint8) for camera in DROID.cameras}
    request |= {"observation/state": recorded[0], "whole_chunk": True}

    def ask(summary):
        stop.set()
        assert threads
        actions = WebsocketClientPolicy(summary["address"]).infer(request)["actions"]
        assert len(actions) == summary["chunk_length"] > summary["actions"][0]
        assert (recorded.min(axis=0) <= actions).all() and (actions <= recorded.max(axis=0)).all()
        assert np.abs(np.diff([recorded[0], *actions], axis=0)).max() == pytest.approx(0.01, abs=1e-6)
        with pytest.raises(RuntimeError, match="tokens, over the limit"):
            WebsocketClientPolicy(summary["address"]).infer(request | {"prompt": "🙂" * 2000})

    embodia.serve(trained, port=0, task="wave", overrides={"limits.max_step": 0.01}, ready=ask, stop=stop)
    assert len(set(threads)) == 1
    assert "action: 7 joint_position (rad) + 1 gripper (0 open, 1 closed)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"client": "droid"}, "joint velocities"),
        ({"client": "alohaa"}, "aloha"),
        ({"overrides": {"client.cameras.rist": "cam_high"}}, "wrist"),
        ({"tls_key": "key.pem"}, "--tls-cert"),
    ],
)
def test_a_wrong_choice_is_refused_at_the_start(trained, options, message):
    with pytest.raises(InputError, match=message):
        embodia.serve(trained, port=0, **options)
