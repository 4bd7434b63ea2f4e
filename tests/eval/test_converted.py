"""Policies and recordings in other units, forms and orientations than the simulator's, through `eval`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from embodia import simulators
from embodia.checkpoints import loading
from embodia.cli.scores import show_scores
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE, Episode
from embodia.datasets.episode_view import EpisodeView
from embodia.embodiment import Camera, Embodiment, Observation, Part
from embodia.errors import InputError
from embodia.eval import open_loop
from embodia.eval.eval_policy import EvalPolicy
from embodia.robots.simulated import SimulatedRobot
from embodia.schema import Schema
from embodia.simulators import Status, hints
from embodia.stages.evaluate import Evaluate, eval_policies
from tests import robots
from tests.eval import toy


def hand(unit, form, size, angle, orientation, meaning="position", fps=20):
    parts = (
        Part(name="place", size=1, meaning=meaning, unit=unit),
        Part(name="turn", size=size, meaning="rotation", rotation=form, unit=angle),
    )
    cameras = (Camera(name="eye", orientation=orientation),)
    return Embodiment(robot="hand", fps=fps, cameras=cameras, state=parts, action=parts)


SIMULATED = hand("m", "quat_wxyz", 4, "1", "upright")
TRAINED = hand("mm", "euler_xyz", 3, "deg", "mirrored")


def picture(side):
    """A light on the left (-1) or on the right (1)."""
    return np.repeat([side < 0, side > 0], 8)[None, :, None] * np.full((16, 16, 3), 255, np.uint8)


class Scenes:
    """The hand must go 0.3 m towards the light, and turn 90 degrees about z."""

    def __init__(self, seeds):
        self.instructions = ["Reach"] * len(seeds)
        self.sides = [1 if seed % 20 else -1 for seed in seeds]
        self.poses = [np.array([0, 1, 0, 0, 0], np.float32) for _ in seeds]
        self.steps = 0

    def observe(self, episodes):
        return [Observation({"eye": picture(self.sides[i])}, self.poses[i]) for i in episodes]

    def step(self, episodes, actions):
        self.steps += 1
        statuses = []
        for i, action in zip(episodes, actions, strict=True):
            self.poses[i] = action
            is_there = np.allclose(action, [0.3 * self.sides[i], 0.5**0.5, 0, 0, 0.5**0.5], atol=1e-5)
            statuses.append(Status(is_there, self.steps == 3))
        return statuses


class Simulator(toy.Simulator):
    class Options(Schema):
        control_mode: str = "position"
        fps: float = 20
        shadows: bool = False

    def __init__(self, task, options=None):
        self.options = self.Options(**options or {})
        self.embodiment = hand(
            "m", "quat_wxyz", 4, "1", "upright", self.options.control_mode, self.options.fps
        )

    def options_to_fit(self, wanted):
        return {"control_mode": wanted.action[0].meaning, "fps": wanted.fps, "shadows": True}

    def start(self, scene_seeds, variation):
        return Scenes(scene_seeds)


def act(situation):
    """Move by 100 mm and 30 degrees. In a mirror, the light is on the other side."""
    seen = situation.history[-1]
    side = 1 if seen.pictures["eye"][8, 2, 0] > 128 else -1
    return seen.state[None] + [100 * side, 0, 0, 30]


def policy(embodiment):
    embodiments = {0: embodiment}
    about = {"name": "run/1", "identity": "id", "step": 1, "past": 0, "embodiments": embodiments}
    return SimpleNamespace(**about, act=lambda _, situations: np.array(list(map(act, situations))))


@pytest.fixture
def evaluate(monkeypatch, tmp_path):
    toy.without_ray(monkeypatch)
    monkeypatch.setattr(simulators, "create", Simulator)
    monkeypatch.setattr(hints, "create", Simulator)
    monkeypatch.setattr(loading.PolicyCache, "load", lambda _, policy: policy)
    (tmp_path / "toy.yaml").write_text(json.dumps({"tasks": ["toy:hand"], "episodes": 4}))

    def run(embodiment):
        monkeypatch.setattr(eval_policies, "resolve", lambda name, **_: [policy(embodiment)])
        return Evaluate(["run/1"], tmp_path / "toy.yaml").run(tmp_path / "out")

    return run


def test_a_policy_in_millimetres_degrees_and_a_mirror_solves_the_task(evaluate, capsys):
    result = evaluate(TRAINED)
    assert result.summary["scores"][0]["successes"] == 4
    assert result.summary["conversions"] == {
        "run/1": [
            "camera eye from upright to mirrored",
            "state place from m to mm",
            "state turn from quat_wxyz, 1 to euler_xyz, deg",
            "action place from mm to m",
            "action turn from euler_xyz, deg to quat_wxyz, 1",
        ]
    }
    show_scores(result.summary, result.out, as_json=False)
    for text in (capsys.readouterr().out, (result.out / "report.html").read_text()):
        assert "Converted exactly: camera eye from upright to mirrored" in text
    assert list(result.out.glob("videos/*/*.mp4"))


def test_a_policy_must_say_how_its_pictures_lie_if_the_simulator_does(evaluate):
    with pytest.raises(InputError, match=r"does not say how it takes the pictures of eye.* Add --card"):
        evaluate(TRAINED.unoriented)


@pytest.mark.parametrize(
    ("embodiment", "fix"),
    [
        (
            hand("mm", "rot6d", 6, "1", "upright", "position_delta", 10),
            "It fits with --set simulator.control_mode=position_delta --set simulator.fps=10.0.",
        ),
        (
            TRAINED.model_copy(update={"robot": "foot", "fps": 10}),
            "With --set simulator.fps=10, only this is left: the robot is foot against hand.",
        ),
        (TRAINED.model_copy(update={"robot": "foot"}), "or train on recordings from this one."),
    ],
)
def test_a_refusal_names_only_the_options_that_help(evaluate, embodiment, fix):
    with pytest.raises(InputError) as refusal:
        evaluate(embodiment)
    assert str(refusal.value).endswith(fix)


def test_a_rehearsed_drive_converts_as_well():
    robot = SimulatedRobot(Simulator("toy:hand"), TRAINED)
    robot.start(1)
    for _ in range(3):
        robot.send(act(SimpleNamespace(history=[robot.observe()]))[0])
    assert robot.success


def test_recorded_data_is_converted_and_is_never_flipped_on_a_guess(tmp_path):
    turns = Rotation.from_euler("z", [[0], [30], [60], [90]], degrees=True).as_quat(scalar_first=True)
    poses = np.column_stack([[0, 0.1, 0.2, 0.3], turns]).astype(np.float32)
    episode = Episode("Reach", {STATE: poses[:-1], ACTION: poses[1:]}, {"eye": [picture(1)] * 3})
    dataset = Dataset(robots.write(tmp_path / "data", SIMULATED, [episode]))
    assert "camera eye from upright to mirrored" in EvalPolicy.on_data(policy(TRAINED), dataset).conversions
    predicted = open_loop.predict(act, TRAINED, 0, EpisodeView(dataset, 0), seed=0)
    np.testing.assert_allclose(predicted.actions, poses[1:], atol=1e-5)
    dataset.embodiment = SIMULATED.unoriented
    with pytest.raises(InputError, match="does not say how its own lie"):
        EvalPolicy.on_data(policy(TRAINED), dataset)
