"""A planner's answers, its cameras, and the client of a chat server."""

import threading

import numpy as np
import pytest

from embodia.checkpoints import planner_ref
from embodia.embodiment import Camera
from embodia.errors import InputError
from embodia.policies import planning
from embodia.policies.planning import Question, Reply
from embodia.policies.planning_settings import AskingSettings, Questioner
from embodia.policies.remote import ServerFault
from tests.chat import chat_server, pictures_of, text_of

PICTURE = np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8)
QUESTION = Question([PICTURE], "Make tea", ["Fill the kettle", "Fill the kettle", "Boil"])


@pytest.mark.parametrize(
    ("text", "subtask"),
    [
        (" Pour the water\n", "Pour the water"),
        ('"boil."', "Boil"),
        ('**Press "on"**', 'Press "on"'),
        ("<think>Is it hot?\nYes.</think>\nPour", "Pour"),
        ("Done.", "done"),
        ("", None),
        ("42", None),
        ("1. Boil\n2. Pour", None),
        ("Pour\x1b[2J", None),
        ("very " * 50, None),
    ],
)
def test_a_reply_is_read_as_one_subtask_or_as_none(text, subtask):
    assert planning.parse(Reply(text), QUESTION) == subtask


def test_a_reply_that_is_cut_short_or_not_among_the_choices_is_unusable():
    assert planning.parse(Reply("Pour the", is_cut=True), QUESTION) is None
    closed = Question([PICTURE], "Make tea", ["Boil"], choices=["Pour it."])
    assert [planning.parse(Reply(text), closed) for text in ("pour it", "Boil")] == ["Pour it.", None]


def test_a_planner_gets_its_own_cameras_in_its_own_order_and_orientation():
    offered = [Camera(name="wrist"), Camera(name="top", orientation="upside_down"), Camera(name="side")]
    pictures = {"wrist": PICTURE // 2, "top": PICTURE, "side": PICTURE // 3}
    settings = AskingSettings(subtasks=["Boil"])
    tuned_on = ((Camera(name="top", orientation="upright"), Camera(name="wrist")),)
    tuned = Questioner.of(offered, tuned_on, settings).question(pictures, "Make tea", [])
    np.testing.assert_array_equal(tuned.pictures, [PICTURE[::-1], PICTURE // 2])
    untuned = Questioner.of(offered, (), settings).question(pictures, "Make tea", [])
    np.testing.assert_array_equal(untuned.pictures, [PICTURE // 2, PICTURE[::-1], PICTURE // 3])
    assert ["Boil" in str(planning.prompt(question)) for question in (tuned, untuned)] == [False, True]
    with pytest.raises(InputError, match="needs the camera top, and there is only wrist"):
        Questioner.of(offered[:1], tuned_on, settings)
    with pytest.raises(InputError, match="one for each"):
        Questioner.of(offered, tuned_on, AskingSettings(cameras=["side"]))


def test_a_planner_of_several_robots_gets_the_cameras_of_the_one_that_fits():
    top, wrist, side = (Camera(name=name) for name in ("top", "wrist", "side"))
    tuned_on = ((side,), (wrist, top), (Camera(name="head"), wrist, top))

    def shown(offered, **keys):
        return [name for name, *_ in Questioner.of(offered, tuned_on, AskingSettings(**keys)).cameras]

    assert shown([top, side]) == ["side"]
    assert shown([top, side, wrist]) == ["wrist", "top"]
    assert shown([top, side, wrist], cameras=["top"]) == ["top"]
    with pytest.raises(InputError, match="needs the camera"):
        shown([top])


def ask(server, **settings):
    return planning.ask(planner_ref.resolve(server.address, AskingSettings(**settings)).load(), [QUESTION])


def test_a_server_gets_the_exact_pictures_and_only_the_planners_key(monkeypatch):
    monkeypatch.setenv("EMBODIA_API_KEY", "of-the-policy-server")
    with chat_server(lambda _: "Pour") as server:
        assert ask(server) == ["Pour"]
        monkeypatch.setenv("EMBODIA_PLANNER_API_KEY", "of-the-planner\n")
        ask(server, request={"temperature": None, "seed": 1})
    assert server.keys == [None] * 2 + ["Bearer of-the-planner"] * 2
    assert server.paths == ["/v1/models", "/v1/chat/completions"] * 2
    plain, changed = server.requests
    np.testing.assert_array_equal(pictures_of(plain), [PICTURE])
    assert "Make tea" in text_of(plain) and ": Fill the kettle; Boil\n" in text_of(plain)
    assert (plain["model"], plain["temperature"]) == ("big", 0)
    assert changed.keys() ^ plain.keys() == {"temperature", "seed"}


@pytest.mark.parametrize(("models", "message"), [(("a", "b"), "the models a, b"), ((), "no list of models")])
def test_the_model_must_be_named_unless_the_server_has_just_one(models, message):
    with chat_server(lambda request: f"Ask {request['model']}", models) as server:
        with pytest.raises(InputError, match=f"{message}.*planner.model=NAME"):
            ask(server)
        assert ask(server, model="b") == ["Ask b"]


@pytest.mark.parametrize(
    ("status", "message"), [(401, "EMBODIA_PLANNER_API_KEY"), (400, "400"), (302, "302")]
)
def test_a_refusal_names_the_fix_without_the_key_and_no_redirect_is_followed(status, message, monkeypatch):
    monkeypatch.setenv("EMBODIA_PLANNER_API_KEY", "a-long-secret")
    with chat_server(lambda _: status) as server, pytest.raises(InputError, match=message) as refusal:
        ask(server)
    assert "a-long-secret" not in str(refusal.value) and "/elsewhere" not in server.paths


def test_a_busy_server_is_asked_again_and_a_silent_one_is_given_up():
    replies = iter([429, "Pour"])
    with chat_server(lambda _: next(replies)) as server:
        assert ask(server) == ["Pour"]
        planner = planner_ref.resolve(server.address, AskingSettings(timeout=0.3)).load()
        released = threading.Event()
        server.answer = lambda _: str(released.wait())
        with pytest.raises(ServerFault, match=r"no answer in 0\.3 s"):
            planning.ask(planner, [QUESTION])
        released.set()


def test_an_address_with_a_password_is_refused_before_it_is_used():
    with chat_server(str) as server, pytest.raises(InputError, match="cannot hold a password"):
        planner_ref.resolve(server.address.replace("://", "://me:secret@"))
    assert not server.paths
