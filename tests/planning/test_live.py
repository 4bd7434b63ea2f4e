"""A planner beside the policy server and beside a drive, where nothing may wait for it."""

import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from embodia import InputError
from embodia.checkpoints import planner_ref
from embodia.datasets.dataset import Dataset
from embodia.policies.planning_settings import LiveAskingSettings
from embodia.realtime import live_plan
from embodia.realtime.live_plan import BackgroundPlanner
from tests import driving
from tests.chat import chat_server, pictures_of, text_of
from tests.drive_bench import Bench
from tests.serving.served import serving

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # openpi's use of websockets


def by_shade(request):
    return f"Shade {pictures_of(request)[0][0, 0, 0]}"


@contextmanager
def served_with(answer, episode_gap=60, **keys):
    settings = LiveAskingSettings(**{"interval": 0.001} | keys)
    with chat_server(by_shade) as server:
        ref = planner_ref.resolve(server.address, settings)
        questioner = ref.questioner(driving.ARM.cameras, settings)
        with closing(BackgroundPlanner(ref.load, ref.is_served, questioner, settings)) as planner:
            planner.start().result()
            server.answer = answer
            server.requests.clear()
            with serving(driving.ARM, planner=planner, episode_gap=episode_gap) as policy:
                yield policy, server


def send(robot, shade, **more):
    picture = np.full((8, 8, 3), shade, np.uint8)
    request = {"prompt": "Tidy up", "observation/front": picture, "observation/state": np.zeros(3)}
    return robot.infer(request | more)["subtask"]


def send_until(subtask, robot, shade, **more):
    deadline = time.monotonic() + 30
    while send(robot, shade, **more) != subtask:
        assert time.monotonic() < deadline


def test_each_client_has_its_own_plan_and_replies_go_on_while_the_planner_hangs():
    released = threading.Event()

    def hanging(request):
        if by_shade(request) == "Shade 3":
            released.wait()
        return by_shade(request)

    with served_with(hanging) as (policy, server):
        first, second = policy.connect(), policy.connect()
        assert (send(first, 1), send(second, 2)) == ("Shade 1", "Shade 2")
        while "Shade 3" not in map(by_shade, server.requests):
            assert send(first, 3) == "Shade 1"
        assert {send(first, 3) for _ in range(5)} == {"Shade 1"}
        send_until("Shade 4", second, 4)
        released.set()
        send_until("Shade 3", first, 3)
        assert policy.told[-1].task == "Shade 3"
    assert list(map(by_shade, server.requests)).count("Shade 3") <= 2  # the one that hung, and the next
    assert not any("Shade 1" in text_of(one) and "Shade 2" in text_of(one) for one in server.requests)


def test_an_episode_begins_with_another_prompt_or_seed_an_earlier_step_or_a_silence():
    with served_with(by_shade, interval=1000, episode_gap=0.5) as (policy, server):
        robot = policy.connect()
        requests = [{"step": 0}, {"step": 8}, {"step": 0}, {"step": 8, "seed": 1}, {"prompt": "Wash"}]
        subtasks = [send(robot, shade, **more) for shade, more in enumerate(requests)]
        time.sleep(0.6)
        subtasks.append(send(robot, 5, prompt="Wash"))
    assert subtasks == [f"Shade {shade}" for shade in (0, 0, 2, 3, 4, 5)]
    assert all("so far: none" in text_of(request) for request in server.requests)


def test_without_a_first_answer_the_policy_gets_the_whole_task_and_the_log_says_so(capsys):
    released = threading.Event()
    with served_with(lambda _: str(released.wait()), wait=0.05, interval=0.01) as (policy, _):
        robot = policy.connect()
        assert send(robot, 1) == "Tidy up"
        time.sleep(0.05)
        assert send(robot, 1) == "Tidy up"
    released.set()
    assert "asked once. The last subtask held where an answer was missing: 1 late" in capsys.readouterr().err


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """The planner's server is asked at once, and its answer shows 0.7 s later on the simulated clock."""
    bench = Bench(monkeypatch, tmp_path)
    planners_clock = driving.Clock(latency=0.7)
    sleep = bench.clock.sleep

    def ask(planner, question):
        future = planners_clock.submit(planner._answer, question)
        future.set_running_or_notify_cancel()
        return future

    monkeypatch.setattr(bench.clock, "sleep", lambda seconds: (sleep(seconds), planners_clock.sleep(seconds)))
    monkeypatch.setattr(live_plan, "time", bench.clock)
    monkeypatch.setattr(live_plan, "wait", lambda *_: SimpleNamespace(done=()))  # for the first try
    monkeypatch.setattr(BackgroundPlanner, "ask", ask)
    with closing(bench.operator):
        yield bench


def test_a_drive_never_pauses_for_the_planner_and_records_its_subtasks_as_a_models(bench):
    answers = iter(["Hold still", "Reach", "Reach.", 400, "?", "Lift", "done"])
    with driving.server() as served, chat_server(lambda _: next(answers)) as server:
        summary = bench.drive(served, planner=server.address, settings={"seconds": 5.5})
    moving = np.flatnonzero(bench.arm.sent("wheel.vel"))
    assert len(moving) == 5.5 * driving.FPS
    np.testing.assert_allclose(np.diff(np.array(bench.arm.times)[moving]), 1 / driving.FPS)
    assert summary["planner"]["answers"] == {"questions": 6, "late": 0, "failed": 1, "unusable": 1}
    told = {request["prompt"]: request["step"] for request in reversed(served.requests)}
    assert told.keys() == {"Wave", "Reach", "Lift"} and told["Reach"] == 0  # the first is the warm-up's
    dataset = Dataset(bench.out)
    subtasks = [(one.start, one.text, one.by) for one in dataset.subtasks(0)]
    assert subtasks == [(0, "Reach", "model"), (told["Lift"], "Lift", "model")]
    assert dataset.goal(0) == "Wave"
    assert "Subtask: Lift" in bench.said and "1 failed, 1 unusable" in bench.said


def test_a_planner_that_refuses_is_found_before_the_robot_is_connected(monkeypatch, tmp_path):
    bench = Bench(monkeypatch, tmp_path)
    with closing(bench.operator), driving.server() as served, chat_server(lambda _: 401) as server:
        with pytest.raises(InputError, match="refused access"):
            bench.drive(served, planner=server.address)
        assert not bench.arm.commands
