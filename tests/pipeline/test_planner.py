"""A pipeline passes a planner to its evaluation."""

import json

import pytest

from tests.chat import chat_server


@pytest.mark.slow
def test_another_planner_repeats_the_whole_evaluation_and_nothing_else(job):
    assert job.ran() == ["ingest", "train", "eval"]
    with chat_server(lambda _: "Go right") as server:
        planner = f"eval.planner={server.address}"
        for number, keys in [(2, [planner]), (3, [planner, "eval.set.planner.latency=2"])]:
            assert (job.ran(*keys), len(job.done.played)) == ([f"eval-{number}"], 5)
        assert job.ran(planner) == job.ran() == []
        assert (job.ran(planner, "eval.set.episodes=10"), len(job.done.played)) == (["eval-4"], 5)
    rows = map(json.loads, (job.out / "eval-4/episodes.jsonl").read_text().splitlines())
    assert [row["plan"]["subtasks"] for row in rows] == [[[0, "Go right"]]] * 10


@pytest.mark.slow
def test_a_repeat_runs_the_episodes_again_in_which_the_planner_failed(job):
    with chat_server(lambda _: 200) as server:  # a reply without a message
        planner = f"eval.planner={server.address}"
        assert job.ran(planner) == ["ingest", "train", "eval"]
        server.answer = lambda _: "Go right"
        assert (job.ran(planner), len(job.done.played)) == (["eval"], 5)
        assert job.ran(planner) == []
