import json
import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from embodia import checkpoints
from embodia.checkpoints import loading
from embodia.checkpoints.resolve import resolve
from embodia.embodiment import Observation, Situation
from tests import support
from tests.robots import DROID

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # openpi's use of websockets


@contextmanager
def serve(*arguments):
    command = [support.EMBODIA, "serve", *map(str, arguments), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield json.loads(process.stdout.readline())
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0
        finally:
            process.kill()


@pytest.mark.slow
def test_a_served_run_answers_as_its_last_checkpoint_does_here(trained):
    rng = np.random.default_rng(0)
    pictures = {camera.name: rng.integers(0, 256, (54, 96, 3), np.uint8) for camera in DROID.cameras}
    now = Observation(pictures, rng.random(8, np.float32))
    situations = [Situation("fold the towel", [now], seed, step=0) for seed in range(3)]
    last = checkpoints.find(trained)[-1]
    expected = support.acting_policy(last).act(0, situations)
    with serve(trained) as summary:
        assert summary["address"].startswith("ws://127.0.0.1:")
        request = {f"observation/{name}": picture for name, picture in pictures.items()}
        request |= {"observation/state": now.state, "prompt": "fold the towel"}
        reply = WebsocketClientPolicy(summary["address"]).infer(request)
        [served] = resolve(summary["address"])
        actions = loading.PolicyCache().load(served).act(0, situations)
    assert reply["actions"] == pytest.approx(expected[0], abs=1e-4)
    assert actions == pytest.approx(expected, abs=1e-4)
    assert (served.serves, summary["actions"]) == (last.identity, [2, 8])  # the recipe executes 2


@pytest.mark.slow
def test_a_foreign_droid_model_answers_nvidias_client(models):
    request = {
        "prompt": "put the marker in the cup",
        "observation/image": np.zeros((540, 640, 3), np.uint8),
        "observation/joint_position": np.zeros(7),
        "observation/gripper_position": np.zeros(1),
    }
    with serve(models["edge"], "--card", "droid") as summary:
        assert WebsocketClientPolicy(summary["address"]).infer(request)["action"].shape == (32, 8)
