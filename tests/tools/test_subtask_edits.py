"""Subtasks that a person sets in `edit` and `view`, and those that a model proposes."""

import shutil

import numpy as np
import pytest

import embodia
from embodia.checkpoints import planner_ref
from embodia.errors import Unfinished
from embodia.policies.planning import Reply
from embodia.policies.remote import ServerFault
from tests import teleop
from tests.browser import Tab, chromium
from tests.datasets.helpers import number_in
from tests.datasets.test_subtasks import listed
from tests.tools.test_view import MARKUP, show_frame, viewing

STEPS = {0: "Reach", 13: "Grasp", 15: "Lift", 36: "done"}  # by their first frames
PROPOSED = [(0, "Reach", "model"), (13, "Grasp", "model"), (15, "Lift", "model")]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    return teleop.ingest(teleop.record(folder / "raw", range(4), frames=40), folder / "data")


@pytest.fixture
def data(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


class Model:
    """It reads the frame's number off the picture, and answers what `answer` makes of that."""

    def __init__(self, monkeypatch):
        self.questions = 0
        self.answer = lambda frame: STEPS[max(start for start in STEPS if start <= frame)]
        reference = planner_ref.PlannerRef("the reader of bars", "0", (), lambda: self)
        monkeypatch.setattr(planner_ref, "resolve", lambda *_: reference)

    def reply(self, chats, max_tokens):
        self.questions += len(chats)
        return [Reply(self.answer(number_in(np.array(chat[0]["content"][0]["image"])))) for chat in chats]


@pytest.fixture
def model(monkeypatch):
    return Model(monkeypatch)


def test_subtasks_count_recorded_frames_and_can_be_taken_back(data):
    embodia.edit(data, episodes=[0, 1], subtask=["20: Fold: twice ", "0:Reach", "35:Leave"])
    embodia.edit(data, episodes=1, trim="10:30")
    assert listed(data)[:3] == [
        [(0, "Reach", "person"), (20, "Fold: twice", "person"), (35, "Leave", "person")],
        [(0, "Reach", "person"), (10, "Fold: twice", "person")],
        [],
    ]
    embodia.edit(data, episodes=0, subtask="5:Wait")
    assert [(own.start, own.text) for own in embodia.open_dataset(data)[0].subtasks] == [(5, "Wait")]
    assert embodia.edit(data, episodes="0-3", clear_subtasks=True)["changed"] == [0, 1]
    assert listed(data) == [[]] * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subtask": "Reach"}, "not FRAME:TEXT"),
        ({"subtask": "3: "}, "not FRAME:TEXT"),
        ({"subtask": "40:Late"}, "has 40 frames"),
        ({"subtask": ["3:a", "3:b"]}, "Two subtasks"),
        ({"subtask": "3:caf\udce9"}, "not valid text"),
        ({"subtask": "3:a", "drop": True}, "one change"),
        ({"drop": True, "overrides": {"planner.interval": 2}}, "--propose-subtasks"),
        ({"propose_subtasks": "model", "overrides": {"interval": 2}}, "start with `planner.`"),
    ],
)
def test_a_bad_change_is_refused(data, change, message):
    with pytest.raises(embodia.InputError, match=message):
        embodia.edit(data, episodes=0, **change)
    assert not (data / "meta/edits").exists()


def test_a_model_labels_only_the_episodes_that_have_no_subtasks(data, model):
    embodia.edit(data, episodes=0, subtask="38:Mine")
    embodia.edit(data, episodes=0, trim=":30")
    embodia.edit(data, episodes=1, trim="14:")
    embodia.edit(data, episodes=2, drop=True)
    summary = embodia.edit(data, propose_subtasks="model", overrides={"planner.interval": 1})
    assert summary["changed"] == [1, 3] and "model-labelled" in summary["notes"][0]
    assert listed(data) == [[], [(0, "Grasp", "model"), (1, "Lift", "model")], PROPOSED]
    assert embodia.inspect(data)["subtasks"] == {"model-labelled": 5}
    asked = model.questions
    assert asked < 40  # of 66 frames
    assert not embodia.edit(data, propose_subtasks="model")["changed"] and model.questions == asked


def test_what_a_person_sets_while_the_model_thinks_stays(data, model):
    def answer(frame):
        embodia.edit(data, episodes=0, subtask="0:Mine")
        return "Reach"

    model.answer = answer
    embodia.edit(data, episodes="0-1", propose_subtasks="model")
    assert listed(data)[:2] == [[(0, "Mine", "person")], [(0, "Reach", "model")]]


def test_a_model_that_repeats_the_goal_or_fails_labels_nothing(data, model):
    model.answer = lambda frame: embodia.open_dataset(data)[0].task + "."
    assert "named no subtask" in embodia.edit(data, episodes=0, propose_subtasks="model")["notes"][0]

    def fail(frame):
        raise ServerFault("The server is gone.")

    model.answer = fail
    with pytest.raises(Unfinished, match="Repeat the command"):
        embodia.edit(data, propose_subtasks="model")
    assert listed(data) == [[]] * 4


def test_a_person_corrects_a_models_labels_in_the_page(data, model, tmp_path):
    embodia.edit(data, episodes=0, propose_subtasks="model")
    with viewing(data) as page, chromium(tmp_path / "profile") as browser:
        tab = Tab(browser, page["url"] + "#0")
        tab.wait_for("13:15")
        show_frame(tab, 14)
        assert tab.run("document.querySelector('#present-subtask').innerText") == "Grasp model-labelled"
        tab.click("#subtasks li:nth-child(2) button:last-child")
        tab.wait_for("0:15")
        show_frame(tab, 30)
        tab.tap("KeyB")
        assert tab.run("document.activeElement.id") == "subtask"
        tab.type("#subtask", MARKUP)
        tab.click("#subtask-form button:last-child")
        tab.wait_for(f"{MARKUP} set by a person")
    assert listed(data)[0] == [(0, "Reach", "model"), (15, "Lift", "model"), (30, MARKUP, "person")]
