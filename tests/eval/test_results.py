from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.robots import DROID
from embodia.embodiment import Observation, Situation
from embodia.eval import report, results
from embodia.eval.results import Row
from embodia.eval.rollout import converting
from embodia.eval.suite import Suite
from tests.test_embodiment import COMMANDED


def rows(checkpoint, step, successes, episodes, task="sim:task"):
    about = {
        "checkpoint": checkpoint,
        "identity": checkpoint,
        "step": step,
        "task": task,
        "steps": 9,
        "video": None,
    }
    return [Row(**about, seed=seed, success=seed < successes) for seed in range(episodes)]


def test_intervals_are_wilsons():
    """The values are from Newcombe (1998), Statistics in Medicine 17, table II."""
    scores = results.score(rows("a", 1, 81, 263) + rows("b", 2, 0, 20))
    assert [score.ci95 for score in scores] == [
        pytest.approx((0.2553, 0.3662), abs=1e-4),
        pytest.approx((0, 0.1611), abs=1e-4),
    ]


def test_of_equals_the_later_checkpoint_is_best():
    assert results.best(results.score(rows("a", 1, 9, 10) + rows("b", 2, 9, 10) + rows("c", 3, 8, 10))) == "b"


def test_names_are_as_short_as_tells_them_apart():
    assert list(results.short_names(["/r/a/checkpoints/s1", "/r/a/checkpoints/s2"]).values()) == ["s1", "s2"]
    assert list(results.short_names(["/r/a/checkpoints/s1", "/r/b/checkpoints/s1"]).values()) == [
        "a/s1",
        "b/s1",
    ]


def test_users_text_stays_text_in_the_report(tmp_path):
    text = '<script>"$\\oops$'
    found = rows(f"/runs/{text}/checkpoints/{text}", 1, 1, 2, task=text)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(report.write(tmp_path, Suite(tasks=[text]), found, results.score(found)).read_text())
    assert text in texts
    assert "img" in tags
    assert "script" not in tags


def test_a_grippers_sense_is_converted_on_the_way_in_and_out():
    seen = []

    def act(robot, situations):
        seen.append(situations[0].history[-1].state[-1])
        return np.array([[[0.0] * 7 + [1.0]]])  # DROID's "closed"

    simulated = DROID.model_copy(update={"state": COMMANDED, "action": COMMANDED})
    wide_open = Observation({}, np.array([0.0] * 7 + [1.0]))
    actions = converting(SimpleNamespace(act=act), 0, DROID, simulated)([Situation("", [wide_open], 0, 0)])
    assert (seen, actions[0, 0, -1]) == ([0], -1)
