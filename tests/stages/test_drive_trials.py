"""`embodia drive --trials`, on a mock arm with a scripted operator, and on a toy simulator."""

import contextlib
from collections import Counter
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import embodia
from embodia import InputError, Unfinished, simulators
from embodia.lineage import tracing
from embodia.platform import tracking
from embodia.policies.profile import Columns, Profile
from embodia.stages.drive.trials import order_in
from tests.chat import chat_server
from tests.drive_bench import Bench
from tests.driving import CHUNK, server
from tests.eval import toy

_PROFILE = Profile.unknown(toy.POINT).model_copy(update={"action": Columns(names=["x"], low=[0], high=[1])})


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.setattr(tracking, "run", lambda *_: contextlib.nullcontext(mock.Mock()))
    monkeypatch.setattr(simulators, "create", toy.Simulator)
    bench = Bench(monkeypatch, tmp_path)
    with contextlib.closing(bench.operator):
        yield bench


def reach(request):
    return (request["step"] + np.arange(CHUNK)[:, None]) / 4


def rest(request):
    return np.zeros((CHUNK, 1))


@contextlib.contextmanager
def toy_servers(*policies):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(server(one, toy.POINT, _PROFILE, one.__name__)) for one in policies]


def rehearse(bench, served, trials):
    return bench.drive(*served, robot="toy:Reach 1", task=None, trials=trials)


def table(bench):
    return pd.read_csv(bench.out / "trials.csv")


@pytest.mark.parametrize("identities", ["ab", "abc"])
def test_the_order_is_balanced_and_depends_on_the_seed(identities):
    orders = [order_in(scene, identities, seed=0) for scene in range(1, 25)]
    assert all(sorted(order) == list(range(len(identities))) for order in orders)
    for scenes in range(len(identities), 25):
        for place in zip(*orders[:scenes], strict=True):
            assert np.ptp(np.bincount(place, minlength=len(identities))) <= 1
    assert orders != [order_in(scene, identities, seed=1) for scene in range(1, 25)]


def test_a_simulator_runs_pairs_alone_and_a_repeat_adds_scenes(bench, tmp_path):
    with toy_servers(rest, reach) as served:
        rehearse(bench, served, 2)
        first = table(bench)
        summary = rehearse(bench, served, 6)
        requests = [len(one.requests) for one in served]
        assert rehearse(bench, served, 6) == summary
    assert [len(one.requests) for one in served] == requests
    assert table(bench)[:4].equals(first) and summary["episodes"] == 12
    assert {request["seed"] for request in served[0].requests} == {r["seed"] for r in served[1].requests}
    assert summary["best"] == served[1].address
    assert summary["ranking"][1]["p"] == pytest.approx(binomtest(0, 6).pvalue)
    again = embodia.evaluate(trials=bench.out / "trials.csv", out=tmp_path / "verdict")
    assert again["ranking"] == summary["ranking"]
    assert len(tracing.trace(bench.out / "results.json")["policies"]) == 2


def test_trials_under_other_keys_of_the_planner_do_not_mix(bench):
    with toy_servers(rest, reach) as served, chat_server(lambda _: "Reach") as planner:
        options = {"robot": "toy:Reach 1", "task": None, "planner": planner.address}
        bench.drive(*served, trials=1, settings={"planner.wait": 0}, **options)
        with pytest.raises(InputError, match=r"planner\.interval was 1.*is now 2"):
            bench.drive(*served, trials=2, settings={"planner.wait": 0, "planner.interval": 2}, **options)
    assert planner.address in tracing.trace(bench.out / "results.json")["planner"]["name"]


def test_the_operator_is_not_told_who_drives_and_a_takeover_is_a_failure(bench):
    def trial(*keys):
        return [("Set the scene", 1, "\n"), *keys]

    def too_far(request):
        return [(500, 0, 0)] * CHUNK

    with server() as one, server(too_far, identity="b") as other:
        options = {"at_terminal": True, "trials": 2, "teleop": "mock_leader"}
        script = [*trial(("Driving", 20, "s")), *trial(("Driving", 20, "\t"), ("You drive", 3, "s"))]
        stopped = bench.drive(one, other, script=[*script, *trial(("Driving", 20, "q"))], **options)
        assert "scores" not in stopped and "--trials 1 for a verdict" in bench.said
        script = [*trial(("Driving", 20, "f")), *trial(("Driving", 20, "s"))]
        summary = bench.drive(one, other, script=script, **options)
    assert not any(hint in bench.said for hint in ("ws://", "limits changed", "late answers"))
    assert table(bench)[["scene", "episode", "success", "taken_over"]].values.tolist() == [
        [1, 0, 1, 0],
        [1, 1, 0, 1],
        [2, 3, 0, 0],
        [2, 4, 1, 0],
    ]
    assert table(bench)["policy"].tolist() == [bench.episodes("source")[number] for number in (0, 1, 3, 4)]
    assert bench.episodes("success")[1] is True
    assert "took over count as failures" in summary["notes"][0]


def test_a_trial_that_a_fault_broke_off_is_run_again(bench):
    faults = ["The server crashed."]

    def flaky(request):
        if request["seed"] % 2 and request["step"] and faults:
            raise ConnectionError(*faults)
        return rest(request)

    with toy_servers(flaky, reach) as served:
        with pytest.raises(Unfinished):
            rehearse(bench, served, 2)
        faults.clear()
        rehearse(bench, served, 2)
    assert Counter(table(bench)["policy"]) == {one.address: 2 for one in served}


def test_edits_mend_an_outcome_and_have_a_trial_run_again(bench):
    with toy_servers(rest, reach) as served:
        rehearse(bench, served, 1)
        failed, solved = table(bench).sort_values("success")["episode"]
        embodia.edit(bench.out, episodes=[failed], outcome="success")
        embodia.edit(bench.out, episodes=[solved], drop=True)
        rehearse(bench, served, 1)
    assert table(bench)[["episode", "success"]].values.tolist() == [[failed, 1], [2, 1]]


def test_a_nan_is_the_policys_failure(bench):
    def diverges(request):
        return rest(request) + (np.nan if request["step"] else 0)

    with toy_servers(diverges, reach) as served:
        summary = rehearse(bench, served, 1)
    assert [standing["successes"] for standing in summary["ranking"]] == [1, 0]


def test_a_policy_is_not_compared_with_itself(bench):
    with toy_servers(reach) as served, pytest.raises(InputError, match="given 2 times"):
        rehearse(bench, served * 2, 1)
