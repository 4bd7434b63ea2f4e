"""A simulator that runs on while the policy computes."""

import numpy as np
import pytest

from embodia import simulators
from embodia.checkpoints.loading import PolicyCache
from embodia.embodiment import Part
from embodia.errors import InputError
from embodia.rollout import loop
from embodia.rollout.disturbances import conditions
from embodia.rollout.workers import RolloutRequest, SimulatorWorker, WorkerSettings
from tests.eval import toy

POSITION = toy.POINT.action
DELTA = (Part(name="x", size=1, meaning="position_delta"),)


def play(latency, chunk, execute=None, parts=POSITION, past=0):
    """The nth request is answered with 100 n + 1, + 2 and so on. Returns the actions and the situations."""
    asked = []

    def act(situations):
        asked.extend(situations)
        return [100 * len(asked) + 1 + np.arange(chunk)[:, None]]

    real_time = loop.RealTime(latency, execute, parts)
    [trajectory] = loop.collect(toy.Line([0]), act, past=past, real_time=real_time)
    return np.ravel(trajectory.actions).tolist(), asked


def test_rows_that_are_past_when_a_chunk_arrives_are_skipped():
    actions, asked = play(latency=2, chunk=8, execute=3)
    assert actions == [101, 102, 103, 104, 105, 203, 204, 205, 303, 304, 305, 403]
    assert [situation.step for situation in asked] == [0, 3, 6, 9]


def test_the_policy_is_told_the_remainder_and_the_delay():
    _, (first, second, *_) = play(latency=2, chunk=8, execute=3)
    assert (first.previous_actions, first.delay) == (None, 0)
    assert (second.previous_actions.ravel().tolist(), second.delay) == ([104, 105, 106, 107, 108], 2)


def test_without_latency_a_chunk_is_played_as_far_as_the_policy_executes_it():
    actions, _ = play(latency=0, chunk=8, execute=4)
    assert actions == [101, 102, 103, 104, 201, 202, 203, 204, 301, 302, 303, 304]


@pytest.mark.parametrize(("chunk", "latency"), [(2, 1), (4, 2), (8, 1), (8, 3), (8, 4), (9, 4)])
def test_the_robot_never_waits_if_a_chunk_lasts_for_two_answers(chunk, latency):
    actions, _ = play(latency, chunk, parts=DELTA)
    assert 0 not in actions


def test_a_position_is_held_and_a_delta_is_zero_while_the_policy_is_late():
    assert play(latency=3, chunk=2)[0] == [101, 102, 102, 102, 102, 201, 202, 202, 202, 202, 301, 302]
    assert play(latency=3, chunk=2, parts=DELTA)[0] == [101, 102, 0, 0, 0, 201, 202, 0, 0, 0, 301, 302]


def test_a_step_of_waiting_uses_up_no_row():
    assert play(latency=3, chunk=4, parts=DELTA)[0][:9] == [101, 102, 103, 104, 204, 0, 0, 302, 303]


@pytest.mark.parametrize(("chunk", "latency"), [(8, 2), (4, 3), (2, 3)])
def test_a_policy_that_looks_back_sees_consecutive_steps(chunk, latency):
    scenes = toy.Line([0])
    seen = []

    def act(situations):
        seen.append((scenes.places[0][-3:], [one.state[0] for one in situations[0].history]))
        return [100 * len(seen) + np.arange(chunk)[:, None]]

    loop.collect(scenes, act, past=2, real_time=loop.RealTime(latency, None, POSITION))
    assert len(seen) > 2
    assert all(history[-len(places) :] == places for places, history in seen)


def test_actions_of_unknown_meaning_cannot_be_held():
    with pytest.raises(InputError, match="has to hold still"):
        play(latency=3, chunk=2, parts=(Part(name="x", size=1, meaning="other"),))


def test_a_latency_is_given_in_steps_or_is_rounded_up_to_steps():
    names = ["latency_4steps", "latency_200ms", "latency_201ms", "latency_0ms", "delay"]
    assert [conditions(toy.Simulator(""), name).latency for name in names] == [4, 4, 5, 0, None]  # at 20 Hz
    with pytest.raises(InputError, match="latency_4steps"):
        conditions(toy.Simulator(""), "latency_4")


def test_a_worker_asks_for_whole_chunks_under_a_latency_and_only_then(monkeypatch):
    def chunks(_, situations):
        return np.array([100 * one.step + np.arange(8.0)[:, None] for one in situations])

    policy = toy.policy("run/1")
    vars(policy).update(chunk_length=8, executed_length=3, predict_chunks=chunks)
    policy.act = lambda *arguments: chunks(*arguments)[:, :3]
    monkeypatch.setattr(simulators, "create", toy.Simulator)
    monkeypatch.setattr(PolicyCache, "load", lambda _, policy: policy)
    worker = SimulatorWorker(WorkerSettings({}, timeout=60, instructions=()))

    def actions(variation):
        rollout = worker.collect(RolloutRequest("toy:line", variation, (0,), (0, toy.POINT), policy))
        return np.ravel(rollout.trajectories[0].actions).tolist()[:8]

    assert actions("plain") == actions("latency_0ms") == [0, 1, 2, 300, 301, 302, 600, 601]
    assert actions("latency_100ms") == [0, 1, 2, 3, 4, 302, 303, 304]
