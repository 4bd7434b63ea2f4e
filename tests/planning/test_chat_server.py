"""Our chat server with a scripted planner, as OpenAI's client, LeRobot's and our own see it."""

import json
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest

from embodia.checkpoints import planner_ref
from embodia.checkpoints.planner_ref import PlannerRef
from embodia.embodiment import Camera
from embodia.errors import InputError
from embodia.policies import planning
from embodia.policies.planning import Question, Reply
from embodia.policies.planning_settings import AskingSettings
from embodia.policies.remote import chat_messages
from embodia.serving import access
from embodia.serving.background import in_background
from embodia.serving.chat_server import ChatServer
from tests.chat import chat_server, lerobot_client
from tests.serving.test_real_time_requests import pem  # noqa: F401

CAMERAS = (Camera(name="top"), Camera(name="wrist"))
HELLO = [{"role": "user", "content": "Hello"}]


class Scripted:
    text = "Pour"

    def reply(self, chats, max_tokens):
        self.chat, self.max_tokens = chats[0], max_tokens
        return [Reply(self.text, prompt_tokens=7, new_tokens=2)]


@contextmanager
def serving(tuned_on=(CAMERAS,), key=None, tls=None, **settings):
    planner = Scripted()
    ref = PlannerRef("/runs/tea/checkpoints/000100", "abc", tuned_on, lambda: planner)
    server = ChatServer(ref, AskingSettings(**settings), key, tls)
    with access.bind("127.0.0.1", 0, key) as bound, closing(server):
        server.load()
        planner.address = f"http://127.0.0.1:{bound.getsockname()[1]}/v1"
        with in_background(server.listening(bound)):
            yield planner


def post(planner, body, **headers):
    with closing(HTTPConnection(urlsplit(planner.address).netloc)) as connection:
        data = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", "/v1/chat/completions", data, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def shade(value):
    return np.full((8, 8, 3), value, np.uint8)


def test_openais_client_lists_the_model_and_gets_replies_only_with_the_key():
    with serving(key="sesame") as planner:
        client = openai.OpenAI(base_url=planner.address, api_key="sesame")
        assert [model.id for model in client.models.list()] == ["tea"]
        reply = client.chat.completions.create(model="any", messages=HELLO, max_completion_tokens=5)
        assert (reply.choices[0].message.content, reply.usage.total_tokens, planner.max_tokens) == (
            "Pour",
            9,
            5,
        )
        stream = client.chat.completions.create(model="tea", messages=HELLO, stream=True)
        assert [event.choices[0].delta.content for event in stream] == ["Pour"]
        with pytest.raises(openai.AuthenticationError, match="Bearer"):
            client.with_options(api_key="barley").models.list()


def test_a_web_page_is_refused():
    with serving() as planner:
        assert post(planner, {"messages": HELLO})[0] == 200
        assert post(planner, {"messages": HELLO}, Origin="http://page.example")[0] == 403
        assert post(planner, {"messages": HELLO}, Origin="http://page.example", Host="page.example")[0] == 403


def test_a_bad_request_gets_its_cause_and_no_url_is_fetched(tmp_path):
    def showing(url):
        return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}

    many = chat_messages.write(planning.prompt(Question([shade(0)] * 65, "Make tea")))
    with serving() as planner, chat_server(str) as other:
        for body, cause in [
            (showing(f"{other.address}/picture.png"), "is not fetched"),
            (showing((tmp_path / "picture.png").as_uri()), "is not fetched"),
            (showing("data:image/png;base64,AAAA"), "neither JPEG nor PNG"),
            (showing("data:image/png;base64,A"), "not valid base64"),
            ({"messages": many}, "64 pictures"),
            (b"{", "not JSON"),
            ({"messages": []}, "'messages'"),
            ({"messages": [{"role": "tool", "content": "x"}]}, "role"),
            ({"messages": HELLO, "max_tokens": 0}, "'max_tokens'"),
            ({"messages": HELLO, "tools": [{}]}, "'tools'"),
        ]:
            status, reply = post(planner, body)
            assert status == 400 and cause in reply["error"]["message"]
    assert not other.paths


def test_our_own_client_learns_the_cameras_and_its_prompt_arrives_unchanged():
    question = Question([shade(1), shade(2)], "Make tea", ["Boil"])
    with serving() as planner:
        ref = planner_ref.resolve(planner.address)
        assert planning.ask(ref.load(), [question]) == ["Pour"]
    assert ref.camera_sets == (CAMERAS,) and planner.chat == planning.prompt(question)


@pytest.mark.slow
def test_our_client_reaches_a_server_over_tls_only_if_it_trusts_its_authority(pem, monkeypatch):  # noqa: F811
    with serving(tls=access.tls_context(pem / "box.pem", pem / "box.key")) as planner:
        address = planner.address.replace("http", "https")
        with pytest.raises(InputError, match=r"not trusted.*EMBODIA_CA_FILE"):
            planner_ref.resolve(address)
        monkeypatch.setenv("EMBODIA_CA_FILE", str(pem / "ca.pem"))
        assert planning.ask(planner_ref.resolve(address).load(), [Question([], "Make tea")]) == ["Pour"]


@pytest.mark.slow
def test_lerobots_question_reaches_a_tuned_planner_in_the_form_that_it_was_tuned_on():
    seen = {"wrist": shade(2), "side": shade(3), "top": shade(1), "joint.pos": 0.5}
    history = [({name: shade(9) for name in seen}, command) for command in ("Fill", "Fill", "Boil")]
    with serving() as planner:
        ask = lerobot_client(planner.address, instructions=["Fill", "Boil", "Pour"])
        assert ask(seen, "Make\ntea", history).text == "Pour"
        assert planner.chat == planning.prompt(Question([shade(1), shade(2)], "Make\ntea", ["Fill", "Boil"]))
        for planner.text in ("boil.", "Dance", ""):
            assert ask(seen, "Make tea", history).text == "Boil"
        planner.text = "Done"
        assert ask(seen, "Make tea", history).completed
        with pytest.raises(openai.BadRequestError, match="needs the camera top, and there is only front"):
            ask({"front": shade(1)}, "Make tea")
    with serving(cameras=["side", "top"]) as planner:
        lerobot_client(planner.address)(seen, "Make tea")
    assert planner.chat == planning.prompt(Question([shade(3), shade(1)], "Make tea"))


@pytest.mark.slow
def test_lerobots_own_prompt_reaches_a_model_that_was_not_tuned_here():
    with serving(tuned_on=()) as planner:
        planner.text = '{"scene": "A kettle", "previous_command": "none", "instruction": "Fill"}'
        assert lerobot_client(planner.address)({"front": shade(1)}, "Make tea").text == "Fill"
    assert [turn["role"] for turn in planner.chat] == ["system", "user"]
