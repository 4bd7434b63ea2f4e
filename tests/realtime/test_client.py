"""The client that a robot's own program uses."""

import re
import subprocess
import sys
from importlib.metadata import requires

import numpy as np
import pytest
from packaging.requirements import Requirement

import embodia
from embodia.realtime import client, controller
from tests import driving
from tests.driving import FPS, server
from tests.support import ROOT

PICTURE = np.full((8, 8, 3), 99, np.uint8)
OBSERVATION = {"observation/front": PICTURE, "observation/state": np.zeros(3)}


@pytest.fixture
def run(monkeypatch):
    clock = driving.Clock()
    monkeypatch.setattr(controller, "time", clock)
    monkeypatch.setattr(client, "ThreadPoolExecutor", lambda *_, **__: clock)

    def run(connected, steps, observation=OBSERVATION):
        actions = []
        for _ in range(steps):
            actions.append(connected.act(observation))
            clock.sleep(1 / FPS)
        return actions

    return run


def test_the_client_holds_plays_limits_and_holds_again_when_the_server_is_gone(run):
    with server() as served, embodia.connect(served.address, "Wave", limits={"high": {"joint": 20}}) as robot:
        np.testing.assert_array_equal(run(robot, 8), np.zeros((8, 3)))
        expected = [[min(step / 2, 20), 0, 0.5] for step in range(50)]
        np.testing.assert_array_equal(run(robot, 50), expected)
        served.kill()
        np.testing.assert_array_equal(run(robot, 40)[16:], [[20, 0, 0]] * 24)
        assert "cannot be reached" in robot.fault


def test_a_reset_starts_an_episode_with_another_task(run):
    with server() as served, embodia.connect(served.address, "Wave") as robot:
        run(robot, 30)
        robot.reset("Rest")
        assert [action[0] for action in run(robot, 10)[-3:]] == [0, 0, 0.5]
        with pytest.raises(embodia.InputError, match="'observation/front' is missing"):
            robot.act({"observation/state": np.zeros(3)})
    assert (served.requests[-1]["prompt"], served.requests[-1]["seed"]) == ("Rest", 1)


def test_a_plain_openpi_server_gets_the_callers_keys_and_its_past_rows_are_skipped(run):
    rows = np.arange(16.0)[:, None]
    with server(lambda _: rows, embodiment=None) as served, embodia.connect(served.address, "Wave") as robot:
        actions = run(robot, 32, {"images": {"cam_high": PICTURE}})
    assert actions[:8] == [None] * 8
    assert np.ravel(actions[8:]).tolist() == [*range(8), *range(8, 16), *range(8, 16)]
    assert served.requests[-1].keys() == {"prompt", "images"}


PROGRAM = """
import sys
from importlib.metadata import packages_distributions

installed, address = sys.argv[1].split(), sys.argv[2]
for module, packages in packages_distributions().items():
    if not {package.lower().replace("_", "-") for package in packages} & {*installed, "embodia"}:
        sys.modules.setdefault(module, None)  # importing it fails
assert sys.modules["torch"] is None

import numpy as np
import embodia

observation = {"observation/front": np.full((8, 8, 3), 99, np.uint8), "observation/state": np.zeros(3)}
with embodia.connect(address, "Wave", jpeg=True) as client:
    while not client.act(observation)[2] and not client.fault:
        pass
    print(client.act(observation).tolist(), client.fault)
"""


def with_dependencies(packages):
    for package in packages:
        yield package.lower().replace("_", "-")
        needs = map(Requirement, requires(package) or [])
        yield from with_dependencies(one.name for one in needs if not one.marker or one.marker.evaluate())


def test_the_client_needs_only_the_packages_that_the_docs_name():
    page = (ROOT / "docs/guides/driving.md").read_text()
    named = re.search(r"^pip install (numpy.*)", page, re.M)[1].split()
    with server() as served:
        command = [sys.executable, "-c", PROGRAM, " ".join(with_dependencies(named)), served.address]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.stdout == "[0.5, 0.0, 0.5] None\n", finished.stderr
