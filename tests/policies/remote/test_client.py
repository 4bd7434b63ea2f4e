"""Our client against other people's servers, played here with openpi's own encoder."""

import socket
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpi_client import msgpack_numpy
from websockets.sync.server import serve

from embodia.datasets.card import load_card
from embodia.embodiment import Observation, Situation
from embodia.errors import InputError
from embodia.policies.remote import Malformed, ServerFault, client, messages, wire

DROID = load_card("droid").embodiment
PICTURES = {camera.name: np.full((6, 8, 3), n, np.uint8) for n, camera in enumerate(DROID.cameras)}
SITUATION = Situation("wave", [Observation(PICTURES, np.arange(8, dtype=np.float32))], seed=3, step=4)


@contextmanager
def foreign(reply):
    requests = []

    def converse(connection):
        connection.send(msgpack_numpy.packb({}))
        for frame in connection:
            requests.append(msgpack_numpy.unpackb(frame))
            connection.send(reply if isinstance(reply, str) else msgpack_numpy.packb(reply))

    with serve(converse, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever).start()
        address = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        policy = client.RemotePolicy(client.describe(address, DROID))
        try:
            yield policy, requests
        finally:
            policy.close()


@pytest.mark.parametrize("key", ["actions", "action"])
def test_a_droid_server_gets_its_keys_and_may_answer_under_either(key):
    with foreign({key: np.ones((32, 8)), "video": np.zeros((2, 4, 4, 3), np.uint8)}) as (policy, requests):
        assert policy.act(0, [SITUATION] * 2).tolist() == np.ones((2, 32, 8)).tolist()
        with pytest.raises(InputError, match="--card"):
            client.describe(policy.served.name, None)
    sent = requests[0]
    assert (sent["prompt"], "seed" in sent) == ("wave", False)
    assert sent["observation/joint_position"].tolist() == [0, 1, 2, 3, 4, 5, 6]
    assert sent["observation/gripper_position"].tolist() == [7]
    assert sent["observation/exterior_image_2_left"].tolist() == np.full((6, 8, 3), 2).tolist()


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        ({"actions": np.ones((10, 14))}, InputError, "the robot takes 8"),
        ({"chunk": np.ones((10, 8))}, ServerFault, "neither 'actions' nor 'action'"),
        ("Traceback:\n  line 1\nKeyError: 'state'\n", ServerFault, "KeyError: 'state'"),
    ],
)
def test_a_reply_that_cannot_be_used_says_why(reply, error, message):
    with foreign(reply) as (policy, _), pytest.raises(error, match=message):
        policy.act(0, [SITUATION])


def test_an_address_with_no_server_or_with_a_password_is_bad_input():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        with pytest.raises(InputError, match="the server is running"):
            client.describe(f"ws://127.0.0.1:{port}", DROID)
        with pytest.raises(InputError, match="cannot hold a password"):
            client.describe(f"ws://me:sesame@127.0.0.1:{port}", DROID)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_request_is_read_or_called_malformed(damage):
    frame = bytearray(wire.pack(messages.request(SITUATION, DROID, to_embodia=True)))
    for position, byte in damage:
        frame[position % len(frame)] = byte
    try:
        read = messages.situation(wire.unpack(bytes(frame)), DROID, past=0, count=0)
    except Malformed:
        return
    assert read.history[0].state.shape == (8,)
    assert read.history[0].pictures.keys() == PICTURES.keys()


def test_a_server_that_has_stopped_reading_times_out():
    done = threading.Event()

    def converse(connection):
        with connection.recv_flow_control:  # its thread that reads the socket waits for this lock
            connection.send(msgpack_numpy.packb({}))
            done.wait(30)

    large = dict.fromkeys(PICTURES, np.zeros((1500, 2000, 3), np.uint8))
    situation = Situation("wave", [Observation(large, np.zeros(8))], seed=0, step=0)
    with serve(converse, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever).start()
        served = client.describe(f"ws://127.0.0.1:{server.socket.getsockname()[1]}", DROID)
        start = time.monotonic()
        with pytest.raises(ServerFault, match="no answer"):
            client.RemotePolicy(served, timeout=0.3).act(0, [situation])
        assert time.monotonic() - start < 20
        done.set()
