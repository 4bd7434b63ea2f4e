"""A tiny planner that is really tuned, behind `embodia serve` and beside a trained policy."""

import threading
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy

import embodia
from embodia import InputError
from embodia.policies.remote import client
from tests import planners, robots, support
from tests.chat import lerobot_client

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(scope="module")
def run(one_rank, tmp_path_factory):
    root = tmp_path_factory.mktemp("tuned")
    keys = {"steps": 80, "batch": 6, "optimizer__lr": 1e-2, "objective__done_seconds": 0}
    keys |= {"policy__lora_rank": None, "policy__cameras": ["front"]}
    model, data = planners.write_model(root / "model"), planners.write_data(root / "data")
    return support.train(planners.job(root / "run", model, data, **keys))


@contextmanager
def serving(policy, **options):
    stop, ready = threading.Event(), SimpleQueue()

    def serve():
        try:
            embodia.serve(policy, port=0, ready=ready.put, stop=stop, **options)
        finally:
            ready.put(None)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield ready.get()["address"]
    finally:
        stop.set()
        thread.join()


def picture_for(subtask):
    return np.full((32, 48, 3), planners.SUBTASKS[subtask], np.uint8) + 10


def test_lerobots_client_gets_the_subtask_that_the_picture_calls_for(run, monkeypatch):
    monkeypatch.setenv("EMBODIA_API_KEY", "open-sesame")
    with serving(run) as address:
        for first, second in (planners.order_in(0), planners.order_in(1)):
            ask = lerobot_client(address, api_key_env="EMBODIA_API_KEY")
            history = []
            for wanted, other in [(first, second), (first, second), (second, first), (second, first)]:
                seen = {"wrist": picture_for(other), "front": picture_for(wanted)}
                assert ask(seen, planners.GOAL, history).text == wanted
                history.append((seen, wanted))


def test_a_served_policy_follows_the_planner_from_its_run_and_from_its_server(run, trained):
    request = {f"observation/{one.name}": np.zeros((32, 48, 3), np.uint8) for one in robots.DROID.cameras}
    request |= {"observation/state": np.zeros(8), "prompt": planners.GOAL}
    with pytest.raises(InputError, match="needs the camera front"):
        embodia.serve(trained, port=0, planner=run)
    with pytest.raises(InputError, match="--limit is for a policy"):
        embodia.serve(run, port=0, limit=True)
    keys = {"planner.cameras": ["exterior_2"], "planner.wait": 60}
    with serving(run) as chat_address, serving(trained) as alone:
        for planner in (run, chat_address):
            with serving(trained, planner=planner, overrides=keys) as address:
                assert client.describe(address, None).serves != client.describe(alone, None).serves
                for subtask in planners.SUBTASKS:
                    seen = request | {"observation/exterior_2": picture_for(subtask)}
                    reply = WebsocketClientPolicy(address).infer(seen)
                    expected = WebsocketClientPolicy(alone).infer(seen | {"prompt": subtask})
                    assert reply["subtask"] == subtask
                    np.testing.assert_array_equal(reply["actions"], expected["actions"])
