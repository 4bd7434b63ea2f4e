"""The bridge in a made-up checkout with Aloha's shape. test_stand_in.py runs RoboTwin's real tasks."""

import os
import subprocess
import sys
import time
from contextlib import closing

import av
import numpy as np
import psutil
import pytest
import yaml

from embodia import rollout, simulators
from embodia.checkpoints import loading
from embodia.datasets.dataset import Dataset
from embodia.errors import InputError
from embodia.eval.suite import Suite
from embodia.platform.config import settings
from embodia.simulators import Status
from embodia.stages.evaluate import Evaluate
from tests import support
from tests.datasets import helpers
from tests.eval import toy

TASK = """
import os, sys, time
import numpy as np
sys.modules["envs.robot.robot"] = sys

class reach:
    '''As in RoboTwin's open_laptop, success depends on something that only the expert sets.'''
    plan_success, eval_success, take_action_cnt, step_lim = True, False, 0, 3
    left_joint_path = right_joint_path = []

    def setup_demo(self, seed, **settings):
        self.seed, self.joints = seed, np.zeros(14)

    def play_once(self):
        assert self.seed != 1, "target_pose cannot be None"
        self.goal = 2.0
        for value in (0, 1, 2):
            self.joints = np.full(14, float(value))
            self._take_picture()
        return {"info": {"{a}": "left"}}

    def check_success(self):
        return self.joints[0] == self.goal

    def take_action(self, action, action_type):
        if action[0] == 99:
            print("the renderer crashed", flush=True)
            os._exit(1)
        time.sleep(600 * (action[0] == 98))
        self.joints, self.take_action_cnt = action, self.take_action_cnt + 1
        self.eval_success = self.check_success()

    def get_obs(self):
        red = {"rgb": np.full((32, 32, 4), (200, 30, 30, 255), np.uint8)[..., :3]}
        cameras = {f"{name}_camera": red for name in ("left", "right", "head", "front")}
        return {"observation": cameras, "joint_action": {"vector": self.joints}}

    _take_picture = set_instruction = close_env = lambda *_, **__: None
"""
CONFIG = yaml.safe_dump({"embodiment": ["aloha-agilex"], "camera": {}})
FILES = {
    "envs/reach.py": TASK,
    "sapien.py": "class render:\n    get_device_summary = lambda: 'no device'",
    "description/task_instruction/reach.json": "{}",
    "description/utils/generate_episode_instructions.py": (
        "def generate_episode_descriptions(task, episodes, most):\n"
        "    return [{'seen': ['Reach ' + episodes[0]['{a}']], 'unseen': ['Stretch']}]"
    ),
    "task_config/demo_clean.yml": CONFIG,
    "task_config/demo_randomized.yml": CONFIG,
    "task_config/_embodiment_config.yml": "aloha-agilex: {file_path: ./assets/embodiments/aloha-agilex/}",
    "assets/embodiments/aloha-agilex/config.yml": yaml.safe_dump(
        {
            "arm_joints_name": [list("abcdef"), list("ghijkl")],
            "static_camera_list": [{"name": "head_camera"}, {"name": "front_camera"}],
        }
    ),
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "twin" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "twin" / name).write_text(text)
    monkeypatch.setenv("EMBODIA_ROBOTWIN", str(tmp_path / "twin"))
    monkeypatch.setenv("EMBODIA_ROBOTWIN_PYTHON", sys.executable)
    return tmp_path / "twin"


@pytest.fixture
def twin(root):
    simulator = simulators.create("robotwin:reach")
    yield simulator
    simulator.close()


def step(scene, value, size=14):
    return scene.step([0], np.full((1, size), value))[0]


def test_an_episode_runs_in_a_process_whose_expert_never_saw_the_scene(twin):
    assert twin.scene_seeds([0, 1], "clean") == [0, 2]
    twin.close()
    scene = twin.start([2], "clean")
    assert scene.instructions == ["Stretch"]
    assert step(scene, 1) == Status(success=False, over=False)
    [seen] = scene.observe([0])
    assert (seen.state.tolist(), seen.pictures["head_camera"][0, 0].tolist()) == ([1] * 14, [200, 30, 30])
    assert step(scene, 2) == Status(success=True, over=True)
    scene = twin.start([2], "clean")
    assert [step(scene, 1).over for _ in range(3)] == [False, False, True]
    with pytest.raises(InputError, match="16 values"):
        step(scene, 1, size=16)


def test_the_step_limit_truncates_unless_the_last_step_succeeds(twin):
    running = Status(success=False, over=False)
    scene = twin.start([0], "clean")
    assert [step(scene, 1) for _ in range(3)] == [running, running, Status(False, True, truncated=True)]
    scene = twin.start([0], "clean")
    assert [step(scene, value) for value in (1, 1, 2)] == [running, running, Status(True, True)]


def test_a_truncated_episode_is_observed_after_its_last_step(twin):
    actions = np.repeat([[[3.0], [4.0], [5.0]]], 14, axis=2)
    [episode] = rollout.collect(twin.start([0], "clean"), lambda _: actions, keep_observations=True)
    assert episode.truncated
    assert episode.final_observation.history[-1].state.tolist() == [5] * 14


def test_recordings_are_ingested_with_the_simulators_embodiment(twin, tmp_path):
    assert twin.record([0, 1, 2], tmp_path / "raw", "block") == 2
    out = helpers.convert(tmp_path / "raw", tmp_path / "data").out
    assert Dataset(out).embodiment.misfits(twin.embodiment) == []
    assert helpers.column(out, "action")[:, 0].tolist() == [1, 2, 1, 2]
    with av.open(next(out.glob("videos/*front_camera/*/*.mp4"))) as video:
        assert next(video.decode()).to_ndarray(format="rgb24")[0, 0] == pytest.approx((200, 30, 30), abs=8)
    assert helpers.episodes(out)[0]["tasks"] == ["Reach left"]


def test_a_crash_is_a_fault_with_robotwins_last_words(twin):
    with pytest.raises(RuntimeError, match="the renderer crashed"):
        step(twin.start([0], "clean"), 99)


def test_a_busy_bridge_ends_when_its_parent_is_killed(root):
    script = (
        "import numpy; from embodia import simulators; twin = simulators.create('robotwin:reach');"
        "scene = twin.start([0], 'clean'); print(flush=True); scene.step([0], numpy.full((1, 14), 98))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        [bridge] = psutil.Process(parent.pid).children()
        time.sleep(0.2)
        parent.kill()
    deadline = time.monotonic() + 20
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if bridge.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(bridge.pid)
            time.sleep(0.05)


def test_a_mistake_in_the_installation_says_how_to_mend_it(root, twin):
    with pytest.raises(InputError, match="Did you mean 'reach'"):
        simulators.create("robotwin:reech")
    with pytest.raises(InputError, match="'seen' or 'unseen'"):
        settings.load("suite", "robotwin", Suite, {"simulator.instructions": "new"})
    (root / "envs/reach.py").write_text("import curobo")
    with pytest.raises(InputError, match="No module named 'curobo'"):
        twin.setup()
    (root / "assets/embodiments/aloha-agilex/config.yml").unlink()
    with pytest.raises(InputError, match="with its assets"):
        simulators.create("robotwin:reach")
    del os.environ["EMBODIA_ROBOTWIN"]
    with pytest.raises(InputError, match="Set EMBODIA_ROBOTWIN to its checkout"):
        simulators.create("robotwin:reach")


def test_an_8_wide_policy_is_refused_before_the_14_wide_robot_starts(root, trained, tmp_path):
    (root / "envs/reach.py").write_text("raise SystemExit")
    options = ("--suite", "robotwin", "--set", "tasks=[robotwin:reach]", "--out", tmp_path / "out")
    finished = support.embodia("eval", trained, *options)
    assert finished.returncode == 2
    assert "the action is 7 joint_position (rad) + 1 gripper" in finished.stderr
    assert "against 6 joint_position (rad) + 1 gripper" in finished.stderr
    assert not (tmp_path / "out").exists()


def test_the_suite_has_seen_instructions_in_the_clean_setting_only(root):
    with closing(
        simulators.create("robotwin:reach", settings.load("suite", "robotwin", Suite).simulator)
    ) as twin:
        assert [twin.start([0], name).instructions for name in twin.variations] == [
            ["Reach left"],
            ["Stretch"],
        ]


def test_results_keep_the_instructions_that_they_began_with(root, monkeypatch, tmp_path):
    toy.without_ray(monkeypatch)
    monkeypatch.setattr(loading.PolicyCache, "load", lambda _, policy: policy)
    policy = toy.policy("run/1")
    policy.embodiments = {0: simulators.create("robotwin:reach").embodiment}
    policy.act = lambda *_: np.full((1, 1, 14), 2.0)

    def evaluate(**keys):
        keys |= {"tasks": ["robotwin:reach"], "variations": ["clean"], "videos": 0}
        return Evaluate([policy], "robotwin", overrides=keys).run(tmp_path / "out").summary

    evaluate(episodes=1, simulator={"instructions": "unseen"})  # as the suite was in version 0.1.0
    assert evaluate(episodes=2)["suite"]["simulator"] == {"instructions": "unseen"}
    assert (tmp_path / "out/episodes.jsonl").read_text().count("Stretch") == 2
    with pytest.raises(InputError, match="holds other work"):
        evaluate(episodes=3, **{"simulator.instructions": "seen"})
