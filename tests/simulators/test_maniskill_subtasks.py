"""The true subtasks of ManiSkill's tasks, in recordings and running scenes, and the task PressButtons."""

from contextlib import closing

import h5py
import numpy as np
import pytest

from benchmarks.planner import blind_accuracy
from embodia import simulators
from embodia.datasets.dataset import Dataset
from embodia.datasets.origin import Origin
from embodia.datasets.readers.maniskill import ManiSkillReader
from embodia.datasets.subtasks import Subtask
from embodia.platform.storage import Source
from embodia.simulators import Take
from tests.datasets.helpers import convert

CHEAP = {"gpu_physics": False, "light_meshes": True, "rebuild": False}
COLOURS = ("red", "green", "blue")


@pytest.fixture(scope="module")
def buttons():
    with closing(simulators.create("maniskill:PressButtons", CHEAP)) as simulator:
        yield simulator


def recorded_subtasks(folder):
    reader = ManiSkillReader(Source(str(folder)))
    found = []
    for entry in reader.episodes():
        with reader.open(entry) as recording:
            found.append(recording.subtasks)
    return found


def press(simulator, scenes, colour):
    """Go up, over a button and down, and return whether any step solved the task."""
    base_env = simulator._envs[0].unwrapped
    button = base_env.scene.actors[f"{colour}_button"].pose.sp.p
    solved = False
    for target in ([*base_env.agent.tcp.pose.sp.p[:2], 0.12], [*button[:2], 0.12], [*button[:2], 0.02]):
        for _ in range(7):
            action = np.append(np.clip(15 * (target - base_env.agent.tcp.pose.sp.p), -1, 1), -1)
            solved |= scenes.step([0], action[None].astype(np.float32))[0].success
    return solved


def named(scenes):
    return scenes.subtasks([0])[0].split()[2]


def test_the_labels_in_a_data_set_name_the_cards_on_the_table_and_the_buttons_that_sink(buttons, tmp_path):
    (tmp_path / "raw").mkdir()
    assert buttons.record([0, 1], tmp_path / "raw", "two") == 2
    dataset = Dataset(convert(tmp_path / "raw", tmp_path / "data").out)
    for episode in range(2):
        with h5py.File(tmp_path / "raw/two.h5") as file:
            heights = {name: rows[:, 2] for name, rows in file[f"traj_{episode}/env_states/actors"].items()}
        for frame in range(dataset.lengths[episode]):
            [shown] = [colour for colour in COLOURS if heights[f"{colour}_card"][frame] > 0]
            assert dataset.subtask_at(episode, frame).text == f"Press the {shown} button"
        first, second = dataset.subtasks(episode)
        assert (first.by, second.by) == ("expert", "expert")
        for subtask, end in ((first, second.start), (second, dataset.lengths[episode])):
            sinks = np.diff(heights[f"{subtask.text.split()[2]}_button"]) < 0
            assert np.flatnonzero(sinks).tolist() == [end - 1]
        assert dataset.goal(episode) == buttons.instructions[0] != buttons.task


def test_only_the_named_buttons_in_their_order_solve_it(buttons):
    scenes = buttons.start([3], "nominal")
    first = named(scenes)
    assert not press(buttons, scenes, first)
    second = named(scenes)
    assert press(buttons, scenes, second)
    assert named(scenes) == second != first

    [third] = set(COLOURS) - {first, second}
    for order in ([third, first, second], [first, third, second], [second, first, second]):
        scenes = buttons.start([3], "nominal")
        assert not any([press(buttons, scenes, colour) for colour in order])  # noqa: C419 (all must run)


def test_each_card_comes_first_about_as_often_and_the_camera_sees_its_writing(buttons):
    ink = {colour: [] for colour in COLOURS}
    for seed in range(30):
        scenes = buttons.start([seed], "nominal")
        lower_half = scenes.observe([0])[0].pictures["base_camera"][72:]
        ink[named(scenes)].append((lower_half.max(axis=2) < 50).sum())
    assert min(map(len, ink.values())) >= 5
    assert 20 < np.mean(ink["red"]) < np.mean(ink["green"])  # three letters against five


def test_a_replay_keeps_its_takes_subtasks_or_else_gets_the_true_ones(buttons, tmp_path):
    assert buttons.record([4], tmp_path / "first", "one") == 1
    with h5py.File(tmp_path / "first/one.h5") as file:
        actions = file["traj_0/actions"][:]
    origin = Origin("maniskill:PressButtons-v1", "light", 4, 0)
    own = (Subtask(start=2, text="Do as the card says", by="person"),)
    takes = [Take(origin, actions, {}, subtasks=own), Take(origin, actions, {})]
    assert buttons.replay(takes, tmp_path / "again", "two") == 2
    assert recorded_subtasks(tmp_path / "again") == [own, *recorded_subtasks(tmp_path / "first")]


@pytest.mark.parametrize(
    ("task", "texts"),
    [
        ("PickCube", ["Grasp the cube", "Carry the cube to the target"]),
        pytest.param(
            "StackCube", ["Grasp the red cube", "Put the red cube on the green cube"], marks=pytest.mark.slow
        ),
    ],
)
def test_the_second_subtask_begins_as_the_fingers_meet_the_cube(task, texts, tmp_path):
    """The second episode starts after one that ended with contacts, which the physics still remembers."""
    with closing(simulators.create(f"maniskill:{task}", CHEAP)) as simulator:
        assert simulator.record([0, 1], tmp_path, "two") == 2
    with h5py.File(tmp_path / "two.h5") as file:
        for episode, subtasks in enumerate(recorded_subtasks(tmp_path)):
            assert [subtask.text for subtask in subtasks] == texts
            closes_at = np.argmax(file[f"traj_{episode}/actions"][:, 3] < 0)
            assert closes_at < subtasks[1].start <= closes_at + 3


def test_a_blind_planner_gets_the_commonest_answer_of_each_history():
    rows = [([], "a"), ([], "a"), ([], "b"), (["a"], "b"), (["a"], "c")]
    questions = [{"goal": "g", "so_far": so_far, "expected": expected} for so_far, expected in rows]
    assert blind_accuracy(questions) == 3 / 5
