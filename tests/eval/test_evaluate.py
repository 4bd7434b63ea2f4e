"""The stage's own logic, with a toy simulator and with the workers' functions called in this process."""

import json
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

from embodia import simulators
from embodia.checkpoints import loading
from embodia.cli.scores import show_scores
from embodia.errors import InputError, Unfinished
from embodia.eval import charts
from embodia.eval.judging import judge
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.suite import Suite
from embodia.platform.cluster import worker_pool
from embodia.platform.tracking import mlflow_store
from embodia.simulators import Setup
from embodia.stages.evaluate import Evaluate, eval_policies
from embodia.stages.evaluate.runner import Runner
from tests.eval import toy


@pytest.fixture
def stage(monkeypatch, tmp_path):
    state = toy.without_ray(monkeypatch)
    state.out = tmp_path / "out"

    def run(steps, task="toy:line", episodes=10, variations=(), keys=None, **options):
        (suite := tmp_path / "toy.yaml").write_text(json.dumps({"tasks": [task], "variations": variations}))
        state.blocks.clear()
        names = [f"run/{step}" for step in steps]
        overrides = {"episodes": episodes, **(keys or {})}
        return Evaluate(names, suite, overrides=overrides, **options).run(state.out)

    monkeypatch.setattr(simulators, "create", toy.Simulator)
    monkeypatch.setattr(eval_policies, "resolve", lambda name, **_: [toy.policy(name)])
    monkeypatch.setattr(loading.PolicyCache, "load", lambda _, policy: policy)
    state.run = run
    return state


def solved(result):
    return [(score["successes"], score["episodes"]) for score in result.summary["scores"]]


def test_every_checkpoint_plays_every_variation_and_the_best_is_filmed(stage):
    result = stage.run([2, 9], variations=["plain", "dark", "delay"])
    assert solved(result) == [(2, 10)] * 3 + [(9, 10)] * 3
    assert [one["verdict"] for one in result.summary["ranking"]] == ["best", "worse"]
    assert result.summary["best"] == "run/9"
    assert result.summary["setups"]["toy"][0]["driver"] == "pencil"
    rows = list(map(json.loads, (stage.out / "episodes.jsonl").read_text().splitlines()))
    assert {row["scene_seed"] / row["seed"] for row in rows} == {10}
    page = (stage.out / "report.html").read_text()
    assert (page.count("Solved in"), page.count("Failed after")) == (4, 4)


def test_a_rerun_plays_only_what_is_missing(stage):
    stage.run([3], episodes=7)
    assert stage.run([3], episodes=7).reused and not stage.blocks
    assert solved(stage.run([3], episodes=15)) == [(6, 15)]
    assert [block.seeds[0] % 100 for block in stage.blocks] == [5, 10]
    whole = (stage.out / "episodes.jsonl").read_bytes()
    assert whole.count(b"\n") == 15
    (stage.out / "episodes.jsonl").write_bytes(whole[:-500])  # as a kill may leave it
    stage.run([3], episodes=15)
    assert (len(stage.blocks), (stage.out / "episodes.jsonl").read_bytes()) == (1, whole)


def test_rows_of_another_back_end_are_not_mixed_in(stage, monkeypatch):
    stage.run([3])
    monkeypatch.setattr(toy.Simulator, "backend", "slate")
    with pytest.raises(InputError, match="back end paper"):
        stage.run([3], episodes=15)


def test_tasks_of_one_simulator_may_differ_in_back_end_and_block_size(stage, monkeypatch):
    def setup(self):
        size = int(self.task.removeprefix("toy:"))
        return Setup(backend=f"paper {size}", block_size=size, driver="pencil", versions={})

    monkeypatch.setattr(toy.Simulator, "setup", setup)
    monkeypatch.setattr(toy.Simulator, "setup_depends_on_task", True, raising=False)
    keys = {"tasks": ["toy:2", "toy:1"], "videos": 0}
    for episodes in (2, 4):  # the second run takes the setups from the first's results
        stage.run([3], episodes=episodes, keys=keys)
        sizes = sorted((block.task, len(block.seeds)) for block in stage.blocks)
        assert sizes == [("toy:1", 1), ("toy:1", 1), ("toy:2", 2)]


def test_episodes_that_end_at_success_say_so_and_are_not_mixed_with_others(stage, capsys):
    keys = {"end_at_success": True, "simulator.wind": 2}
    summary = stage.run([3], episodes=5, keys=keys).summary
    rows = list(map(json.loads, (stage.out / "episodes.jsonl").read_text().splitlines()))
    assert [row["steps"] for row in rows] == [1, 1, 1, toy.STEPS, toy.STEPS]
    assert {row["success_at_end"] for row in rows} == {None}
    assert "<code>end_at_success=true</code>" in (stage.out / "report.html").read_text()
    show_scores(summary, stage.out, as_json=False)
    assert "end_at_success=true, simulator.wind=2" in capsys.readouterr().out
    with pytest.raises(InputError, match="end_at_success was true"):
        stage.run([3], keys={"simulator.wind": 2})


def test_a_block_that_keeps_failing_is_in_no_score_and_is_tried_again_later(stage):
    stage.broken = lambda block: block.seeds[0] % 10 == 5
    with pytest.raises(Unfinished, match="5 episodes"):
        stage.run([7])
    summary = json.loads((stage.out / "results.json").read_text())
    assert (summary["scores"][0]["episodes"], summary["faults"]) == (5, {"simulator": 1, "policy": 0})
    stage.broken = lambda block: False
    assert solved(stage.run([7])) == [(7, 10)]


@pytest.mark.parametrize("select", [False, True])
def test_a_policy_that_keeps_failing_is_left_out_and_the_others_are_ranked(stage, select):
    stage.broken, stage.part = lambda block: block.name == "run/9", worker_pool.SERVICE
    with pytest.raises(Unfinished):
        stage.run([9, 2, 6], select=select)
    summary = json.loads((stage.out / "results.json").read_text())
    assert [one["checkpoint"] for one in summary["ranking"]] == ["run/6", "run/2"]
    assert summary["faults"] == {"simulator": 0, "policy": 1}
    assert stage.run([2, 6]).summary["missing_episodes"] == 0


def test_the_selected_winner_is_scored_on_fresh_seeds_and_registered(stage):
    result = stage.run([1, 2, 3, 9, 4, 5], episodes=40, select=True)
    assert (result.summary["best"], solved(result)[3]) == ("run/9", (36, 40))
    fresh, chosen_on = stage.blocks[-8:], stage.blocks[:-8]
    assert {b.name for b in fresh} == {"run/9"} and len(chosen_on) * 5 <= 6 * 40 / 2
    assert {b.seeds for b in fresh}.isdisjoint(b.seeds for b in chosen_on)
    assert stage.run([1, 2, 3, 9, 4, 5], episodes=40, select=True).reused
    client, _ = mlflow_store.open_store()
    assert client.get_model_version_by_alias("toy", "best").source == "run/9"
    assert len(client.search_model_versions("name = 'toy'")) == 1


def test_a_policy_that_solves_nothing_is_not_the_best(stage, capsys):
    summary = stage.run([0], select=True).summary
    assert summary["ranking"][0]["verdict"] != "best"
    assert "No policy is the best" in (stage.out / "report.html").read_text()
    show_scores(summary, stage.out, as_json=False)
    assert "solves nothing" in capsys.readouterr().out


@pytest.mark.parametrize("text", ['<script>"[red]$\\oops$', "=1+1"])
def test_users_text_stays_text(stage, text, capsys, tmp_path):
    stage.broken = lambda block: block.seeds[0] % 10 == 5 and block.variation == "dark"
    with pytest.raises(Unfinished):
        stage.run([3], task=f"toy:{text}", variations=["plain", "dark"])
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((stage.out / "report.html").read_text())
    assert text in texts and "video" in tags and "script" not in tags
    assert json.loads((stage.out / "episodes.jsonl").read_text().splitlines()[0])["instruction"] == text
    show_scores(json.loads((stage.out / "results.json").read_text()), stage.out, as_json=False)
    assert text in capsys.readouterr().out
    (svg,) = charts.of_success(
        judge({"a": toy.rows("a", [1])}).ranking, {"a": tmp_path / text, "b": tmp_path}
    ).values()
    assert b"<script" not in svg


def test_a_replay_starts_a_task_that_its_recordings_name_otherwise(stage, monkeypatch, tmp_path):
    monkeypatch.setattr(toy.Simulator, "recorded_task", "toy:line", raising=False)
    suite = ResolvedSuite.open(Suite(tasks=("toy:0",)), as_recorded=True)
    runner = Runner(suite, tmp_path, None, None, before_work=lambda: None, beside_training=False)
    runner.prepare([SimpleNamespace(policy=None)])
    assert runner.block_size == 5
