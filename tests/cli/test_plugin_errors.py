"""An exception in a plug-in is shown as the user's own traceback, once."""

import pytest

from embodia import checkpoints
from tests import faulty, support

pytestmark = pytest.mark.slow


def messages_of(folder, fault, *arguments):
    finished = support.embodia(*arguments, env=faulty.environment(folder, fault))
    messages = finished.stderr
    assert finished.returncode == 1, messages
    assert messages.count("Traceback (most recent call last)") == 1, messages
    assert messages.count("raise ValueError(") == 1 and "faulty.py" in messages, messages
    assert faulty.SECRET not in messages and "raylet" not in messages and "OOM" not in messages, messages
    return messages


def notes(messages):
    """Return the lines after the traceback."""
    return messages.partition("\nand a second line\n")[2].splitlines()


@pytest.mark.parametrize("place", ["import", "__init__", "setup", "start", "observe", "step"])
def test_in_a_simulator_of_an_evaluation(trained, tmp_path, place):
    options = ["--suite", tmp_path / "suite.yaml", "--out", tmp_path / "out", "--workers", 1]
    lines = notes(messages_of(tmp_path, place, "eval", checkpoints.folders(trained)[-1], *options))
    assert [line.endswith("and a second line. Trying again.") for line in lines[:3]] == [True, True, False]
    assert len(lines) <= 4 and lines[-1].startswith("error: "), lines


@pytest.mark.parametrize("place", ["import", "__init__"])
def test_in_a_simulator_that_the_command_itself_opens(tmp_path, place):
    assert notes(messages_of(tmp_path, f"command:{place}", "record", "faulty:task", tmp_path / "out")) == []


def test_in_an_expert(tmp_path):
    lines = notes(messages_of(tmp_path, "record", "record", "faulty:task", tmp_path / "out", "--episodes", 1))
    assert [line.rpartition(". ")[2] for line in lines] == [
        "Trying again.",
        "Trying again.",
        "Repeat the command to go on.",
    ]
