"""`eval --planner` on a toy task: a point must go out to 0.5 and come back, and only a picture tells when."""

import json
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import av
import numpy as np
import pytest

import embodia
from embodia import InputError, simulators
from embodia.checkpoints import loading
from embodia.cli import inspect_lineage
from embodia.cli.scores import show_scores
from embodia.embodiment import Observation
from embodia.lineage import tracing
from embodia.platform import tracking
from embodia.policies.remote import chat
from embodia.simulators import Status
from embodia.stages.evaluate import eval_policies
from tests import planners, plug_ins, support
from tests.chat import chat_server, pictures_of, text_of
from tests.eval import toy

OUT, BACK = "Go out", "Come back <b>home</b>"
EVERY_THIRD_STEP = {"planner.interval": 3 / toy.POINT.fps}


class Errand(toy.Line):
    def has_arrived(self, episode):
        return max(self.places[episode]) > 0.45

    def observe(self, episodes):
        pictures = [np.full((15, 15, 3), 200 * self.has_arrived(i), np.uint8) for i in episodes]
        seen = super().observe(episodes)
        return [Observation({"eye": eye}, one.state) for eye, one in zip(pictures, seen, strict=True)]

    def step(self, episodes, actions):
        statuses = zip(episodes, super().step(episodes, actions), strict=True)
        return [
            Status(self.has_arrived(i) and self.places[i][-1] == 0, status.over) for i, status in statuses
        ]

    def subtasks(self, episodes):
        return [BACK if self.has_arrived(i) else OUT for i in episodes]


class Errands(toy.Simulator):
    subtasks = (OUT, BACK)

    def start(self, scene_seeds, variation):
        return Errand(scene_seeds, "Run the errand")


def obey(_, situations):
    """It is asked at every other step, and is out after five."""
    return np.array([[[(s.step + k) / 10 * (s.task == OUT)] for k in (1, 2)] for s in situations])


def looking(request):
    return BACK if pictures_of(request)[0].any() else OUT


@pytest.fixture
def bench(monkeypatch, tmp_path):
    policy = toy.policy("run/1")
    policy.act = obey
    monkeypatch.setattr(simulators, "create", Errands)
    monkeypatch.setattr(eval_policies, "resolve", lambda name, **_: [policy])
    monkeypatch.setattr(loading.PolicyCache, "load", lambda _, policy: policy)
    monkeypatch.setattr(chat.RemotePlanner._call.retry, "sleep", lambda _: None)
    suite = tmp_path / "toy.yaml"
    suite.write_text("{tasks: [toy:errand], episodes: 2, videos: 0}")

    def run(planner, keys=(), out="out"):
        overrides = {**(EVERY_THIRD_STEP if planner else {}), **dict(keys)}
        return embodia.evaluate("run/1", suite, tmp_path / out, planner=planner, overrides=overrides)

    def rows(out="out"):
        return list(map(json.loads, (tmp_path / out / "episodes.jsonl").read_text().splitlines()))

    with ExitStack() as stack:
        stack.enter_context(plug_ins.in_this_process())
        yield SimpleNamespace(run=run, rows=rows, server=stack.enter_context(chat_server(looking)))


def successes(summary):
    return summary["scores"][0]["successes"]


def test_a_planner_that_looks_does_as_the_true_subtasks_do_and_the_policy_alone_fails(bench):
    assert successes(bench.run(None, out="alone")) == 0
    assert "plan" not in bench.rows("alone")[0]
    assert successes(bench.run("simulator", out="true")) == 2
    summary = bench.run(bench.server.address)
    assert bench.rows() == bench.rows("true")
    assert bench.rows()[0]["plan"]["subtasks"] == [[0, OUT], [6, BACK]]
    assert summary["planner"]["name"] == f"big at {bench.server.address}/v1"
    assert summary["planner"]["answers"] == {"questions": 8, "late": 0, "failed": 0, "unusable": 0}
    so_far = [text_of(request).splitlines()[1].partition(": ")[2] for request in bench.server.requests[::2]]
    assert so_far == ["none", OUT, OUT, f"{OUT}; {BACK}"]


@pytest.mark.parametrize(("latency", "changes_at", "late"), [(1, 8, 0), (3, 10, 0), (4, 12, 2)])
def test_answers_take_the_stated_steps_except_the_first(bench, latency, changes_at, late):
    """With 4, questions are put at 0, 3, 7 and 11. The third's answer is too late for the last chunk."""
    bench.run("simulator", {"planner.latency": latency})
    plan = bench.rows()[0]["plan"]
    assert plan["subtasks"] == [[0, OUT], [changes_at, BACK]][: 1 + (changes_at < toy.STEPS)]
    assert plan["answers"]["late"] == late


def test_the_last_subtask_holds_through_nonsense_and_failures_and_only_failures_are_run_again(bench, capsys):
    bench.server.answer = lambda request: "1. Hm\n2. Hm" if looking(request) == BACK else OUT
    summary = bench.run(bench.server.address, out="nonsense")
    assert (successes(summary), summary["planner"]["answers"]["unusable"]) == (0, 4)
    asked = len(bench.server.requests)
    bench.run(bench.server.address, out="nonsense")
    assert len(bench.server.requests) == asked

    bench.server.answer = lambda request: 503 if looking(request) == BACK else OUT
    show_scores(bench.run(bench.server.address), Path(), False)
    assert bench.rows()[0]["plan"]["subtasks"] == [[0, OUT]]
    said = capsys.readouterr()
    assert "answered 503" in said.err and "4 failed" in " ".join(said.out.split())
    bench.server.answer = looking
    summary = bench.run(bench.server.address)
    assert (successes(summary), summary["planner"]["answers"]["failed"], len(bench.rows())) == (2, 0, 2)


def test_results_of_other_planners_or_of_none_do_not_mix(bench):
    bench.run("simulator")
    for planner, keys in [(None, {}), (bench.server.address, {}), ("simulator", {"planner.latency": 1})]:
        with pytest.raises(InputError, match="holds other work: its planner"):
            bench.run(planner, keys)
    assert successes(bench.run("simulator", {"episodes": 7})) == 7


def test_results_lead_to_the_planner(bench, tmp_path):
    bench.run(bench.server.address)
    traced = tracing.trace(tmp_path / "out")
    name = f"big at {bench.server.address}/v1"
    assert traced["planner"]["name"] == traced["policies"][-1]["location"] == name
    assert f"  planner    {name}" in inspect_lineage.lines(traced)


@pytest.mark.slow
def test_results_lead_to_the_run_and_the_data_of_a_tuned_planner(bench, one_rank, tmp_path):
    model, data = planners.write_model(tmp_path / "model"), planners.write_data(tmp_path / "data")
    run = support.train(planners.job(tmp_path / "run", model, data, policy__cameras=["front"]))
    embodia.export(run, tmp_path / "export")
    for planner in (run, tmp_path / "export"):
        tracked = mock.MagicMock(id=None)
        with mock.patch.object(tracking, "run", return_value=nullcontext(tracked)):
            bench.run(planner, {"planner.cameras": ["eye"]}, out=f"under-{planner.name}")
        assert [call.args[0]["location"] for call in tracked.log_dataset.call_args_list] == [str(data)]
        traced = embodia.inspect(tmp_path / f"under-{planner.name}/results.json")
        assert traced["policies"][-1]["training"]["run"] == str(run)
        assert [one["location"] for one in traced["datasets"]] == [str(data)] and not traced["broken"]
        assert f"  run        {run}" in inspect_lineage.lines(traced)


def test_the_video_and_the_report_show_the_subtasks(bench, tmp_path):
    bench.run("simulator", {"videos": 1})
    [file] = (tmp_path / "out/videos").rglob("*.mp4")
    with av.open(file) as video:
        frames = [frame.to_ndarray(format="gray") for frame in video.decode(video=0)]
    text_ends = [np.flatnonzero((frame[frame.shape[1] + 2 :] > 128).any(axis=0))[-1] for frame in frames]
    assert len(frames) == toy.STEPS + 1 and 2 * max(text_ends[:6]) < min(text_ends[6:])
    page = (tmp_path / "out/report.html").read_text()
    assert "From step 6: Come back &lt;b&gt;home" in page and "The subtasks came from simulator" in page


def test_what_cannot_work_is_refused_before_any_episode(bench, monkeypatch, tmp_path):
    for planner, keys, message in [
        (None, {"planner.interval": 1}, "there is no planner"),
        ("simulator", {"planner.intervall": 1}, "Did you mean 'interval'"),
        ("simulator", {"planner.model": "big"}, "does not go with"),
        (bench.server.address, {"planner.cameras": ["ear"]}, "needs the camera ear"),
    ]:
        with pytest.raises(InputError, match=message):
            bench.run(planner, keys)
    monkeypatch.setattr(Errands, "subtasks", ())
    with pytest.raises(InputError, match="toy:errand tells no subtasks"):
        bench.run("simulator")
    assert not (tmp_path / "out").exists()
