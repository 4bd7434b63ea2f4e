"""This module follows docs/tutorial.md as a reader would, and checks what the page promises.

The commands run in order, as written and at full size. Each one's output is kept in `logs/`, so that a run
with `--basetemp` gives the text for the page.
"""

import csv
import json
import os
import re
import subprocess
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests import support

pytestmark = pytest.mark.slow

PAGE = support.ROOT / "docs/tutorial.md"
CHOSEN = "step-00001000"
EARLY = "step-00000100"


def commands():
    """Return the lines of the page's `sh` blocks. Its one `bash` block sets up, as make has done here."""
    blocks = re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(), re.S | re.M)
    return re.sub(r"\\\n\s*", "", "".join(blocks)).splitlines()


def start(command, folder, log):
    """Start a command in a shell, which gives way to it so that it gets the signals."""
    path = f"{Path(support.EMBODIA).parent}{os.pathsep}{os.environ['PATH']}"
    with log.open("w") as file:
        return subprocess.Popen(
            ["sh", "-c", f"exec {command}"],
            cwd=folder,
            env=os.environ | {"PATH": path, "COLUMNS": "110"},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
        )


def stop(process):
    process.terminate()
    process.wait(120)


def wait_for_address(process, log):
    pattern = re.compile(r"\w+://127\.0\.0\.1:\d+\S*(?=\s)")
    support.wait_until(lambda: pattern.search(log.read_text()), process)
    return pattern.search(log.read_text()).group()


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """The reader's folder after the last command. `view` and `serve` stay up, as in a second terminal."""
    folder = tmp_path_factory.mktemp("tutorial", numbered=False)
    (folder / "logs").mkdir()
    with ExitStack() as running:
        for number, command in enumerate(commands()):
            log = folder / f"logs/{number:02}.txt"
            process = start(command, folder, log)
            running.callback(stop, process)
            if command.startswith("embodia view"):
                with urllib.request.urlopen(wait_for_address(process, log)) as page:
                    assert b"<html" in page.read()
            elif command.startswith("embodia serve"):
                wait_for_address(process, log)
            else:
                assert process.wait() == 0, f"{command}\n{log.read_text()}"
    return folder


def output_of(folder, beginning):
    """Return what the commands that begin with these words have printed."""
    numbers = [number for number, command in enumerate(commands()) if command.startswith(beginning)]
    return "".join((folder / f"logs/{number:02}.txt").read_text() for number in numbers)


def test_inspect_finds_the_copies_and_the_stray_episode(followed):
    said = output_of(followed, "embodia inspect data/push")
    assert re.search(r"^duplicate .*: 201-210$", said, re.M)
    assert re.search(r"^one_off_task .*: 200$", said, re.M)


def test_the_edits_leave_the_200_good_episodes(followed):
    assert "200 episodes" in output_of(followed, "embodia edit").splitlines()[-1]


def test_the_served_checkpoint_is_among_the_best_on_held_out_episodes(followed):
    results = json.loads((followed / "results/push/results.json").read_text())
    scores = {Path(score["checkpoint"]).name: score for score in results["scores"]}
    assert scores[CHOSEN]["verdict"] != "worse"
    assert scores[EARLY]["verdict"] == "worse"
    for baseline in results["baselines"].values():
        assert scores[CHOSEN]["action_error"] < baseline["action_error"]


def test_the_server_drives_the_arm_to_a_success(followed):
    outcomes = re.findall(r"Recorded episode \d+: .*?, a (\w+)\.", output_of(followed, "embodia drive ws://"))
    assert len(outcomes) == 3
    assert "success" in outcomes


def test_the_chosen_checkpoint_wins_most_trials(followed):
    with (followed / "drives/trials/trials.csv").open(encoding="utf-8-sig") as file:
        trials = list(csv.DictReader(file))
    assert len(trials) == 40
    results = json.loads((followed / "drives/trials/results.json").read_text())
    solved = {Path(score["checkpoint"]).name: score["successes"] for score in results["ranking"]}
    assert solved[CHOSEN] >= 14
    assert solved[CHOSEN] > solved[EARLY]


def test_the_verdict_is_traced_back_to_the_recordings(followed):
    assert "tutorial/recordings" in output_of(followed, "embodia inspect drives/trials")
