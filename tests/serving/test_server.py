"""The server with a policy whose answers show what it was told, driven by openpi's own client and by ours."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from http.client import HTTPConnection

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from embodia.embodiment import Observation, Situation
from embodia.errors import InputError
from embodia.policies.cosmos3.transforms.canvas import Canvas
from embodia.policies.remote import ServerFault, client, wire
from embodia.policies.remote.metadata import ServerMetadata
from embodia.serving import access
from embodia.serving.batcher import Batcher
from embodia.serving.server import Server
from tests.robots import DROID

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # openpi's use of websockets

RNG = np.random.default_rng(0)
VIEWS = {name: RNG.integers(0, 256, (36, 64, 3), np.uint8) for name in ("wrist", "exterior_1", "exterior_2")}
PICTURES = {f"observation/{name}": view for name, view in VIEWS.items()}
STATE = np.arange(8.0)
REQUEST = {"prompt": "wave", "observation/state": STATE, **PICTURES}


class Echo:
    """Its actions are the state, twice."""

    def __init__(self):
        self.batches, self.go = [], threading.Event()
        self.go.set()

    def __call__(self, situations):
        self.batches.append(situations)
        assert self.go.wait(30)
        if any(s.task == "fail" for s in situations):
            raise RuntimeError("a secret path")
        return np.stack([[s.history[-1].state * (np.nan if s.task == "nan" else 1)] * 2 for s in situations])


@contextmanager
def serving(key=None, past=0, port=0, identity="abc"):
    policy, stop, listening = Echo(), threading.Event(), threading.Event()
    bound = access.bind("127.0.0.1", port, key)
    policy.port = bound.getsockname()[1]
    policy.address = f"ws://127.0.0.1:{policy.port}"
    policy.server = Server(
        Batcher(policy), ServerMetadata(identity=identity, step=7, embodiment=DROID, past=past), key
    )

    async def run():
        async with policy.server.listening(bound):
            listening.set()
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=asyncio.run, args=(run(),))
    thread.start()
    try:
        assert listening.wait(30)
        yield policy
    finally:
        policy.go.set()
        stop.set()
        thread.join()


@pytest.fixture
def echo():
    with serving() as policy:
        yield policy


def infer(policy, request, **options):
    return WebsocketClientPolicy("127.0.0.1", policy.port, **options).infer(request)


def health(policy):
    connection = HTTPConnection("127.0.0.1", policy.port, timeout=10)
    connection.request("GET", "/healthz")
    return connection.getresponse().status


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


DROID_STATE = {"observation/joint_position": STATE[:7], "observation/gripper_position": np.float32(7)}
DROID_VIEWS = {
    "observation/wrist_image_left": VIEWS["wrist"],
    "observation/exterior_image_1_left": VIEWS["exterior_1"],
    "observation/exterior_image_2_left": VIEWS["exterior_2"],
}
CHANNELS_FIRST = {name: view.transpose(2, 0, 1) for name, view in VIEWS.items()}


@pytest.mark.parametrize(
    "keys",
    [REQUEST, DROID_STATE | DROID_VIEWS, {"state": STATE.tolist(), "images": CHANNELS_FIRST}],
    ids=["ours", "droid", "aloha"],
)
def test_each_family_of_clients_is_understood(echo, keys):
    reply = infer(echo, keys | {"prompt": "wave", "unused": np.array(["text"])})
    assert reply["actions"].tolist() == reply["action"].tolist() == [STATE.tolist()] * 2
    [[told]] = echo.batches
    assert told.task == "wave"
    assert all(np.array_equal(told.history[0].pictures[name], view) for name, view in VIEWS.items())


def test_nvidias_tiled_picture_reaches_the_model_pixel_for_pixel(echo):
    tiled = RNG.integers(0, 256, (540, 640, 3), np.uint8)
    infer(echo, {"prompt": "wave", "observation/image": tiled, **DROID_STATE})
    pictures, canvas = echo.batches[0][0].history[0].pictures, Canvas(3, (360, 640), (544, 736))
    drawn = canvas.draw([canvas.view(torch.tensor(pictures[name])[None]) for name in VIEWS])
    assert torch.equal(drawn, F.pad(torch.tensor(tiled).permute(2, 0, 1)[None], (0, 96, 0, 4), "reflect"))


def test_a_client_that_sends_no_step_gets_new_noise_each_time(echo):
    robot = WebsocketClientPolicy("127.0.0.1", echo.port)
    for _ in range(3):
        robot.infer(REQUEST)
    assert [batch[0].step for batch in echo.batches] == [0, 1, 2]


def tagged(dtype, shape, data):
    return {b"__ndarray__": True, b"dtype": dtype, b"shape": shape, b"data": data}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prompt", None),
        ("prompt", "a" * 5000),
        ("observation/wrist", None),
        ("observation/wrist", VIEWS["wrist"] / 255),
        ("observation/wrist", VIEWS["wrist"][..., 0]),
        ("observation/wrist", np.zeros((0, 4, 3), np.uint8)),
        ("observation/wrist", tagged("|u1", [10**6, 10**6, 3], b"short")),
        ("observation/state", None),
        ("observation/state", np.zeros(7)),
        ("observation/state", np.full(8, np.nan)),
        ("observation/state", ["a"] * 8),
        ("observation/state", tagged("|O", [8], bytes(64))),
        ("seed", -1),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_a_malformed_observation_is_answered_with_its_key(echo, key, value):
    request = {name: sent for name, sent in (REQUEST | {key: value}).items() if sent is not None}
    with pytest.raises(RuntimeError, match=f"\n'{key}' "):
        infer(echo, request)
    assert echo.batches == []
    assert infer(echo, REQUEST)["actions"].shape == (2, 8)


def test_an_oversized_message_ends_only_its_connection(echo):
    with connect(echo.address, proxy=None) as connection, pytest.raises(ConnectionClosed):
        connection.recv()
        connection.send(wire.pack(REQUEST | {"padding": bytes(wire.MAX_BYTES)}))
        connection.recv()
    assert echo.batches == []
    assert health(echo) == 200


def test_clients_that_wait_share_a_batch_and_not_its_failures(echo):
    tasks = ["first", "wave", "fail", "nan", "wave"]
    echo.go.clear()
    with ThreadPoolExecutor(len(tasks)) as threads:
        replies = []
        for number, task in enumerate(tasks):
            replies.append(
                threads.submit(infer, echo, REQUEST | {"prompt": task, "observation/state": STATE + number})
            )
            wait_until(lambda: echo.batches)
        wait_until(lambda: echo.server._batcher._waiting.qsize() == 4)
        assert health(echo) == 200  # while the policy computes
        echo.go.set()
    assert [len(batch) for batch in echo.batches[:2]] == [1, 4]
    assert [replies[number].result()["actions"][0, 0] for number in (0, 1, 4)] == [0, 1, 4]
    assert "The policy failed" in str(replies[2].exception())
    assert "secret" not in str(replies[2].exception())
    assert "not finite" in str(replies[3].exception())


def test_a_key_is_asked_of_all_but_the_health_check(monkeypatch):
    with serving(key="sesame") as echo:
        assert health(echo) == 200
        for wrong in (None, "sesam"):
            with pytest.raises(InvalidStatus, match="401"):
                infer(echo, REQUEST, api_key=wrong)
        assert infer(echo, REQUEST, api_key="sesame")["actions"].shape == (2, 8)
        with pytest.raises(InputError, match="EMBODIA_API_KEY"):
            client.describe(echo.address, None)
        monkeypatch.setenv("EMBODIA_API_KEY", "sesame")
        assert client.describe(echo.address, None).embodiments == {0: DROID}


def test_an_open_address_needs_a_key_and_a_port_must_be_free(echo):
    with pytest.raises(InputError, match="needs a key"):
        access.bind("0.0.0.0", 0, None)
    with pytest.raises(InputError, match="another --port"):
        access.bind("127.0.0.1", echo.port, None)


def test_web_pages_are_refused(echo):
    for origin in ("https://page.example", "null", "http://127.0.0.1:1"):
        with pytest.raises(InvalidStatus, match="403"), connect(echo.address, origin=origin, proxy=None):
            pass
    with connect(echo.address, origin=f"http://127.0.0.1:{echo.port}", proxy=None) as connection:
        assert connection.recv()
    rebound = access.Headers({"Origin": "http://page.example:8000", "Host": "page.example:8000"})
    assert access.refusal(rebound, None)[0] == 403


def situation(seed, frames=1):
    return Situation("wave", [Observation(VIEWS, STATE + seed + n) for n in range(frames)], seed, step=5)


def test_our_client_hands_over_seed_step_and_history():
    with serving(past=1) as echo:
        served = client.describe(echo.address, None)
        actions = client.RemotePolicy(served).act(0, [situation(seed, frames=2) for seed in (10, 20, 30)])
    assert (served.serves, served.step, served.past) == ("abc", 7, 1)
    assert actions[:, 0, 0].tolist() == [11, 21, 31]
    told = sorted((s.seed, s.step, s.history[0].state[0]) for batch in echo.batches for s in batch)
    assert told == [(10, 5, 10), (20, 5, 20), (30, 5, 30)]


def test_to_our_client_a_nan_is_that_episodes_action_and_no_fault(echo):
    remote = client.RemotePolicy(client.describe(echo.address, None))
    actions = remote.act(0, [situation(1), replace(situation(2), task="nan")])
    assert (actions[0, 0, 0], np.isnan(actions[1]).all()) == (1, True)
    assert remote.act(0, [situation(3), situation(4)])[:, 0, 0].tolist() == [3, 4]


def test_a_key_from_a_file_loses_its_line_break_and_is_never_shown(monkeypatch):
    with serving(key="sesame") as echo:
        monkeypatch.setenv("EMBODIA_API_KEY", "sesame\r\n")
        assert client.describe(echo.address, None).identity != "abc"  # nor does it share a checkpoint's rows
        monkeypatch.setenv("EMBODIA_API_KEY", "ses\name")
        with pytest.raises(InputError, match=r"^(?!.*ses).*EMBODIA_API_KEY"):
            client.describe(echo.address, None)


def test_our_client_outlives_a_restart_but_not_a_change_of_policy():
    with serving() as echo:
        remote = client.RemotePolicy(client.describe(echo.address, None))
        remote.act(0, [situation(1)])
    with serving(port=echo.port):
        assert remote.act(0, [situation(2)])[0, 0, 0] == 2
    with serving(port=echo.port, identity="other"), pytest.raises(InputError, match="another policy"):
        remote.act(0, [situation(3)])


def test_a_late_reply_is_never_taken_for_the_next(echo):
    remote = client.RemotePolicy(client.describe(echo.address, None), timeout=0.2)
    echo.go.clear()
    with pytest.raises(ServerFault, match="no answer"):
        remote.act(0, [situation(1)])
    echo.go.set()
    remote.timeout = 30
    assert remote.act(0, [situation(2)])[0, 0, 0] == 2
