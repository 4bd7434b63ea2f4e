"""Other projects' own client code against our server, with only the robot or the simulator mocked.

Name checkouts of Physical-Intelligence/openpi and NVlabs/RoboLab in OPENPI_CHECKOUT and ROBOLAB_CHECKOUT.
"""

import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch

from tests.serving.served import ALOHA, DROID, DROID_VELOCITIES, LIBERO, serving

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # openpi's use of websockets


class Done(BaseException):
    """A mock robot raises this to end an example, which catches any `Exception`."""


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Import a module of a checkout, with stand-ins for the modules in `mocked`."""

    def load(variable, module, mocked, folder="."):
        if variable not in os.environ:
            pytest.skip(f"{variable} does not name a checkout")
        monkeypatch.syspath_prepend(Path(os.environ[variable], folder).resolve())
        monkeypatch.chdir(tmp_path)
        sys.modules.update(mocked)
        return importlib.import_module(module)

    import einops  # noqa: F401  # a module that is first imported inside the patch would be unloaded after it
    import tree  # noqa: F401

    with patch.dict(sys.modules):
        yield load


def mocks(*names):
    return {name: MagicMock() for name in names}


def stepping(robot, count, result=None):
    """Make a mock robot note `count` actions, and return the list of them."""
    actions = []

    def step(action):
        actions.append(np.array(action))
        if len(actions) == count:
            raise Done
        return result() if result else None

    robot.step = step
    return actions


def picture(level, *shape):
    return np.full(shape, level, np.uint8)


def rows(actions):
    return [round(100 * float(action[0])) for action in actions]


def test_openpis_droid_example(load, monkeypatch):
    mocked = mocks("moviepy", "moviepy.editor", "droid", "droid.robot_env", "pandas", "tyro", "faulthandler")
    example = load("OPENPI_CHECKOUT", "examples.droid.main", mocked)
    robot = example.RobotEnv.return_value
    robot.get_observation.return_value = {
        "image": {f"{name}_left": picture(50 * n, 720, 1280, 4) for n, name in enumerate("ABC", 1)},
        "robot_state": {"cartesian_position": [0] * 6, "joint_positions": [0.1] * 7, "gripper_position": 0.0},
    }
    monkeypatch.setattr("builtins.input", lambda _: "wave")
    actions = stepping(robot, 10)

    def run(policy):
        example.main(example.Args("A", "B", "C", "left", remote_host="127.0.0.1", remote_port=policy.port))

    with serving(DROID) as policy, pytest.raises(RuntimeError, match="joint velocities"):
        run(policy)
    with serving(DROID, client="droid-positions") as policy, pytest.raises(AssertionError):
        run(policy)
    assert actions == []
    with serving(DROID_VELOCITIES) as policy, pytest.raises(Done):
        run(policy)
    assert rows(actions) == [*range(8), 0, 1]
    assert np.unique(policy.seen.pictures["wrist_image_left"]).tolist() == [150]


def test_openpis_aloha_example(load):
    example = load(
        "OPENPI_CHECKOUT", "examples.aloha_real.main", mocks("examples.aloha_real.real_env", "tyro")
    )
    cameras = ("cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist")

    def sensed():
        images = {name: picture(50 * n, 480, 640, 3) for n, name in enumerate(cameras, 1)}
        return SimpleNamespace(observation={"qpos": np.zeros(14), "images": images})

    robot = example._env._real_env.make_real_env.return_value
    robot.reset = sensed
    actions = stepping(robot, 27, sensed)
    with serving(ALOHA, task="fold") as policy, pytest.raises(Done):
        example.main(example.Args("127.0.0.1", policy.port))
    assert rows(actions) == [*range(25), 0, 1]
    assert np.unique(policy.seen.pictures["right_wrist"]).tolist() == [200]


def test_openpis_simulated_aloha_example(load):
    example = load(
        "OPENPI_CHECKOUT", "main", mocks("gym_aloha", "gymnasium", "saver", "tyro"), "examples/aloha_sim"
    )
    sensed = {"pixels": {"top": picture(50, 480, 640, 3)}, "agent_pos": np.zeros(14)}
    simulator = example._env.gymnasium.make.return_value
    simulator.reset.return_value = (sensed, {})
    actions = stepping(simulator, 12, lambda: (sensed, 0, False, False, {}))
    with serving(ALOHA, task="fold") as policy, pytest.raises(Done):
        example.main(example.Args(host="127.0.0.1", port=policy.port))
    assert rows(actions) == [*range(10), 0, 1]
    assert np.unique(policy.seen.pictures["top"]).tolist() == [50]


def test_openpis_libero_example(load):
    mocked = mocks("imageio", "libero", "libero.libero", "libero.libero.envs", "tyro")
    example = load("OPENPI_CHECKOUT", "examples.libero.main", mocked)
    suite = MagicMock(n_tasks=1)
    suite.get_task.return_value = SimpleNamespace(language="wave", problem_folder="a", bddl_file="b")
    example.benchmark.get_benchmark_dict.return_value = {"libero_spatial": lambda: suite}
    example.get_libero_path.return_value = "."
    upright = picture(50, 256, 256, 3)
    upright[:128, :128] = 250
    sensed = {
        "agentview_image": upright[::-1],  # as LIBERO renders it
        "robot0_eye_in_hand_image": upright[::-1],
        "robot0_eef_pos": np.zeros(3),
        "robot0_eef_quat": np.array([1.0, 0, 0, 0]),
        "robot0_gripper_qpos": np.array([0.04, -0.04]),
    }
    actions = stepping(example.OffScreenRenderEnv.return_value, 17, lambda: (sensed, 0, False, {}))
    with serving(LIBERO) as policy, pytest.raises(Done):
        example.eval_libero(example.Args("127.0.0.1", policy.port))
    assert rows(actions[10:]) == [*range(5), 0, 1]
    assert policy.seen.pictures["agentview"][[0, 0, -1, -1], [0, -1, 0, -1], 0].tolist() == [250, 50, 50, 50]


@pytest.mark.parametrize(
    ("module", "name", "client", "steps"),
    [("cosmos3", "Cosmos3Client", None, 32), ("pi0_family", "Pi0DroidJointposClient", "droid-positions", 15)],
)
def test_robolabs_clients(load, module, name, client, steps):
    # The package around this module imports Isaac Lab.
    base = load("ROBOLAB_CHECKOUT", "base_client", {}, "robolab/eval")
    mocked = mocks("robolab", "robolab.eval") | {"robolab.eval.base_client": base}
    kind = getattr(load("ROBOLAB_CHECKOUT", f"policies.{module}.client", mocked), name)
    cameras = ("over_shoulder_left_camera", "over_shoulder_right_camera", "wrist_cam")
    sensed = {
        "image_obs": {
            name: torch.tensor(picture(50 * n, 1, 720, 1280, 3)) for n, name in enumerate(cameras, 1)
        },
        "proprio_obs": {"arm_joint_pos": torch.zeros(1, 7), "gripper_pos": torch.zeros(1, 1)},
    }
    with serving(DROID, executed=32, client=client) as policy:
        robot = kind("127.0.0.1", policy.port)
        actions = [robot.infer(sensed, "wave")["action"] for _ in range(steps + 1)]
    assert rows(actions) == [*range(steps), 0]
    assert np.unique(policy.seen.pictures["wrist_image_left"]).tolist() == [150]
