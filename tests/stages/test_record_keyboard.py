import http.client
import json
import re
import signal
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from embodia import simulators
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION
from embodia.errors import InputError
from embodia.platform.storage import Source
from embodia.stages.record import RecordKeyboard, replaying
from embodia.stages.record.collecting import BlockLog
from embodia.stages.record.keyboard import KeyboardSession
from embodia.stages.record.page import Page
from tests import support
from tests.browser import Tab, chromium

TASK = "maniskill:PushCube-v1"
MARKUP = "<img src=x onerror=\"document.title='broken'\"> & push"


class Rail:
    """A simulator and its arm. An episode is solved 20 steps to the right."""

    instruction, step_limit = MARKUP, 50

    @contextmanager
    def drive(self, seed, folder, name):
        self.file, self.moves = folder / name, []
        yield self

    def step(self, move, grip):
        self.moves.append([*map(float, move), grip])
        return sum(right for right, *_ in self.moves) >= 20

    def views(self):
        return {MARKUP: np.zeros((8, 8, 3), np.uint8)}

    cameras = views

    def save(self):
        self.file.write_text(json.dumps(self.moves))


@pytest.fixture
def page():
    with closing(Page()) as page:
        yield page


def start(page, out, episodes):
    session = KeyboardSession(rail := Rail(), page, out, BlockLog(out), episodes)
    threading.Thread(target=session.run, args=[10], daemon=True).start()
    return rail


def dial(page, host=None, **options):
    """`host` is the name by which the client believes that it reached the page."""
    link = socket.create_connection(("127.0.0.1", page.port))
    return connect(f"ws://{host or f'127.0.0.1:{page.port}'}/arm", sock=link, **options)


def ask(connection, do, **more):
    connection.send(json.dumps({"do": do, **more}))
    return json.loads(connection.recv(30))


def solve(connection):
    while (state := ask(connection, "move", move=[1, 0, 0]))["phase"] != "solved":
        pass
    return state


def test_keep_discard_and_redo_and_going_on(page, tmp_path):
    start(page, tmp_path, episodes=1)
    with dial(page) as tab:
        assert ask(tab, "keep")["note"] == "Only a solved episode can be kept."
        solve(tab)
        assert [ask(tab, "redo")[key] for key in ("seed", "steps")] == [10, 0]
        solve(tab)
        assert ask(tab, "discard")["seed"] == 11
        assert ask(tab, "grip")["grip"]
    with dial(page) as tab:
        assert ask(tab, "look")["steps"] == 3
        assert solve(tab) == ask(tab, "move", move=[0, 1, 0])  # a key that is still down adds nothing
        assert ask(tab, "keep")["phase"] == "finished"
        assert [file.name for file in tmp_path.glob("t*")] == ["trajectory_11"]
        assert (
            json.loads((tmp_path / "trajectory_11").read_text()) == [[0, 0, 0, 1]] * 3 + [[1, 0, 0, 1]] * 20
        )
    with closing(Page()) as again:
        start(again, tmp_path, episodes=2)
        with dial(again) as tab:
            assert [ask(tab, "look")[key] for key in ("seed", "kept")] == [12, 1]


def test_it_listens_on_loopback_and_lets_in_only_its_own_page(page):
    ours = [
        c for c in psutil.Process().net_connections() if c.status == "LISTEN" and c.laddr.port == page.port
    ]
    assert [c.laddr.ip for c in ours] == ["127.0.0.1"]
    for host, origin in [
        (None, "http://example.com"),
        (None, "null"),
        (None, "http://127.0.0.1:1"),  # another server on this machine
        ("example.com", "http://example.com"),  # a name that was pointed at loopback
        ("example.com", None),
    ]:
        with pytest.raises(InvalidStatus, match="403"), dial(page, host, origin=origin):
            pass
    for host, path, status in [
        ("localhost:9", "/", 200),
        ("example.com", "/", 403),
        ("localhost", "/../x", 404),
    ]:
        with closing(http.client.HTTPConnection("127.0.0.1", page.port)) as client:
            client.request("GET", path, headers={"Host": host})
            assert client.getresponse().status == status
    with dial(page, "localhost:9", origin="http://localhost:9") as tunnelled:
        assert tunnelled.ping().wait(30)


@pytest.mark.parametrize(
    "text", ["{", '{"do": "fly"}', *(f'{{"do": "move", "move": [{x}, 0, 0]}}' for x in ("NaN", 2))]
)
def test_a_bad_command_ends_only_its_connection(page, tmp_path, text):
    start(page, tmp_path, episodes=1)
    with dial(page) as tab, pytest.raises(ConnectionClosed, match="not a command"):
        tab.send(text)
        tab.recv(30)
    with dial(page) as tab:
        assert ask(tab, "look")["steps"] == 0


@pytest.mark.parametrize("task", ["maniskill:PokeCube-v1", "maniskill-droid:PickCube-v1"])
def test_other_arms_move_as_the_view_says_and_leave_no_file_unless_saved(task, tmp_path):
    simulator = simulators.create(task)
    with simulator.drive(0, tmp_path, "one") as arm:
        hand = simulator._driven_env.unwrapped.agent.tcp
        before = hand.pose.sp.p
        for _ in range(3):
            arm.step(np.array([1, 0, -1]), grip=False)
        nearer, right, up = hand.pose.sp.p - before
        assert abs(nearer) < 0.01 < min(right, -up)
    assert not list(tmp_path.iterdir())


def test_a_task_without_one_panda_is_refused(tmp_path):
    with pytest.raises(InputError, match="drives one Panda"):
        RecordKeyboard("maniskill:TwoRobotPickCube-v1", episodes=1, seed=0).run(tmp_path)


def test_the_page_shows_text_as_text_and_records_only_while_a_key_is_down(page, tmp_path):
    rail = start(page, tmp_path, episodes=1)
    with chromium(tmp_path / "profile") as browser:
        tab = Tab(browser, f"http://localhost:{page.port}")
        tab.wait_for("Step 0 ")
        assert tab.text.count(MARKUP) == 3 and tab.run("document.images.length") == 2
        tab.tap("ArrowUp")
        tab.wait_for("Step 1 ")
        time.sleep(1)
        assert rail.moves == [[0, -1, 0, False]]
        tab.key("keyDown", "KeyA")
        support.wait_until(lambda: len(rail.moves) > 3, browser.process)
        tab.run("dispatchEvent(new Event('blur'))")
        time.sleep(1)
        steps = len(rail.moves)
        time.sleep(1)
        assert len(rail.moves) == steps
        Tab(browser, f"http://127.0.0.1:{page.port}").wait_for(f"Step {steps} ")
        tab.wait_for("Another tab is driving")


def test_a_second_press_skips_no_scene(page, tmp_path):
    start(page, tmp_path, episodes=1)
    with chromium(tmp_path / "profile") as browser:
        tab = Tab(browser, f"http://localhost:{page.port}")
        tab.wait_for("Seed 10 ")
        press = "dispatchEvent(new KeyboardEvent('keydown', {code: 'Backspace'}));"
        assert "Discarded." in tab.run(f"{press} {press} document.body.innerText")  # before any answer
        tab.wait_for("Seed 11 ")
        tab.tap("ArrowUp")
        tab.wait_for("Step 1 ")
        assert "Seed 11 " in tab.text


@contextmanager
def recording(out, log):
    command = [support.EMBODIA, "record", TASK, out, "--keyboard", "--episodes", "2", "--json"]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with (
        log.open("w") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, preexec_fn=heed_ctrl_c) as process,
    ):
        try:
            support.wait_until(lambda: "ssh" in log.read_text(), process)
            yield process, re.search(r"http://\S+", log.read_text())[0]
        finally:
            process.kill()


def push_the_cube(tab, seed):
    """To behind the cube of that seed, down, and then towards the target for as long as it takes."""
    cube = simulators.create(TASK, {"gpu_physics": False})._make()
    cube.reset(seed=seed)
    x, y, z = cube.unwrapped.obj.pose.sp.p - cube.unwrapped.agent.tcp.pose.sp.p
    keys = ["KeyS" if x > 0.06 else "KeyW"] * round(abs(x - 0.06) / 0.016)
    keys += ["KeyD" if y > 0 else "KeyA"] * round(abs(y) / 0.016) + ["KeyQ"] * round(-z / 0.016)
    tab.wait_for(f"Seed {seed} · Step 0 ")
    tab.tap("Space")
    for step, code in enumerate(keys, start=3):
        tab.wait_for(f"Step {step} ")
        tab.tap(code)
    tab.wait_for(f"Step {len(keys) + 3} ")
    tab.key("keyDown", "KeyS")
    tab.wait_for("Solved!")
    tab.key("keyUp", "KeyS")
    return int(re.search(r"Step (\d+)", tab.text)[1])


@pytest.mark.slow
def test_keys_in_a_browser_solve_pushcube_and_the_episodes_ingest(tmp_path):
    out, log = tmp_path / "out", tmp_path / "log"
    with chromium(tmp_path / "profile") as browser:
        with recording(out, log) as (process, url):
            tab = Tab(browser, url)
            steps = [push_the_cube(tab, seed=0)]
            tab.screenshot(tmp_path / "solved.png")
            tab.tap("Enter")
            tab.wait_for("Kept 1 of 2")
            tab.tap("Backspace")
            tab.wait_for("Seed 2 ")
            tab.screenshot(tmp_path / "driving.png")
            tab.close()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
            assert "holds 1 episode." in log.read_text() and "Traceback" not in log.read_text()
        with recording(out, log) as (process, url):
            tab = Tab(browser, url)
            steps.append(push_the_cube(tab, seed=2))
            tab.tap("Enter")
            tab.wait_for("All 2 episodes are kept")
            assert json.loads(process.communicate(timeout=60)[0]) == {"episodes": 2}
    assert RecordKeyboard(TASK, episodes=2, seed=0).run(out).reused
    assert support.embodia_json("ingest", out, tmp_path / "data")["rejected"] == []
    data = Dataset(tmp_path / "data")
    assert data.embodiment == simulators.create(TASK).embodiment
    assert data.episodes["episode_id"].to_pylist() == [f"{TASK}/nominal/0", f"{TASK}/nominal/2"]
    assert data.lengths.tolist() == steps and max(steps) <= 50
    assert (~data.rows[ACTION][:, :3].any(axis=1)).sum() == 2 * 3  # it stood still only to close its hand
    schedule = replaying.make_schedule(TASK, Source(data.root), seed=0)
    assert replaying.recorder(TASK, schedule, tmp_path / "replayed")((0,)) == (0, 1)
