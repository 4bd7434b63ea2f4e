"""An external process is tested with a made-up bridge, which runs in this same Python."""

import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from embodia.errors import InputError
from embodia.simulators.external import ExternalProcess, Installation, server

BRIDGE = """
import os, subprocess, sys, time
import numpy as np

class create:
    def __init__(self, send, *arguments):
        self.send, self.arguments = send, arguments

    def echo(self, **message):
        return message

    def count(self, up_to):
        for number in range(up_to):
            self.send({"number": np.array(number)})
        return {"error": "an ordinary key"}

    def run(self, code):
        return {"value": eval(code, globals(), {"self": self})}
"""


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(*arguments, source=BRIDGE, timeout=60):
            bridge = tmp_path / "bridge.py"
            bridge.write_text(source)
            installation = Installation("Toy", tmp_path, sys.executable, "Install it again.")
            process = ExternalProcess(installation, bridge, *arguments, timeout=timeout)
            return stack.enter_context(closing(process))

        yield start


def run(process, code):
    return process.call("run", code=code)["value"]


def test_arrays_keep_their_place_type_and_shape_in_both_directions(start):
    pictures = np.random.default_rng(0).integers(0, 256, (4, 200, 300, 4), np.uint8)[..., :3]
    arrays = [pictures, np.float32([[1.5, np.nan]]).T, np.array([True, False]), np.zeros((0, 3))]
    reply = start().call("echo", nested={"arrays": arrays}, text="é")
    assert reply["text"] == "é"
    for received, sent in zip(reply["nested"]["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)


def test_streamed_messages_come_before_the_result(start):
    messages = list(start().stream("count", up_to=2))
    assert messages == [{"number": 0}, {"number": 1}, {"error": "an ordinary key"}]


def test_the_bridge_gets_its_arguments_and_none_of_our_modules(start, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "ours"))
    process = start("a task", "2")
    assert run(process, "self.arguments") == ["a task", "2"]
    assert run(process, "os.getcwd()") == str(tmp_path)
    unwanted = {tmp_path / "ours", tmp_path, Path(server.__file__).parent}
    assert not unwanted & set(map(Path, run(process, "sys.path")))


def test_an_error_comes_back_and_the_process_goes_on(start):
    process = start()
    with pytest.raises(RuntimeError, match=r"(?s)^Toy failed:\nTraceback.*ZeroDivisionError"):
        run(process, "1 / 0")
    with pytest.raises(RuntimeError, match="not JSON serializable"):
        run(process, "[np.zeros(2), np.array([None])]")
    with pytest.raises(InputError, match=r"^Toy in .* does not run \(FileNotFound.*\)\. Install it again\.$"):
        run(process, "open('mesh.obj')")
    assert run(process, "1 + 1") == 2


def test_a_bridge_that_does_not_load_blames_the_installation(start):
    with pytest.raises(InputError, match=r"No module named 'absent_package'\)\. Install it again"):
        start(source="import absent_package").call("echo")


def test_a_hang_is_reported(start):
    with pytest.raises(RuntimeError, match=r"Toy's process gave no answer in 0\.2 s"):
        run(start(timeout=0.2), "time.sleep(600)")


def test_closing_ends_the_children_too(tmp_path):
    (tmp_path / "bridge.py").write_text(BRIDGE)
    installation = Installation("Toy", tmp_path, sys.executable, "")
    with closing(ExternalProcess(installation, tmp_path / "bridge.py", timeout=60)) as process:
        child = psutil.Process(run(process, "subprocess.Popen(['sleep', '600']).pid"))
    _, alive = psutil.wait_procs([child], timeout=2)
    assert all(orphan.status() == psutil.STATUS_ZOMBIE for orphan in alive)


def test_a_bridge_refuses_with_its_own_message_and_lives_on(start):
    process = start()
    with pytest.raises(InputError, match=r"^Choose another task\.$"):
        run(process, "sys.exit('Choose another task.')")
    assert run(process, "1 + 1") == 2
