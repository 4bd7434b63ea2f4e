"""Settings that only change how a policy acts never train it again."""

import json

import pytest

import embodia
from embodia import checkpoints
from embodia.policies.cosmos3.model import flow


@pytest.fixture
def sampled(monkeypatch):
    """The steps and the guidance of each call of the sampler."""
    calls, sample = set(), flow.sample
    monkeypatch.setattr(flow, "sample", lambda *given: calls.add(given[2:4]) or sample(*given))
    return calls


def overrides_in(folder):
    return list(json.loads((folder / "results.json").read_text())["overrides"].values())


def test_changing_them_in_a_pipeline_repeats_only_the_evaluation(job, sampled):
    assert job.ran() == ["ingest", "train", "eval"]
    for number, (assignment, expected, changed) in enumerate(
        [
            ("train.set.policy.sampling_steps=2", (2, 1), {"policy.sampling_steps": 2}),
            ("eval.set.policy.guidance=2", (1, 2), {"policy.guidance": 2}),
            ("train.set.policy.execute=2", (1, 1), {"policy.execute": 2}),
        ],
        start=2,
    ):
        sampled.clear()
        assert job.ran(assignment) == [f"eval-{number}"]
        assert (sampled, len(job.done.played)) == ({expected}, 5)
        assert overrides_in(job.out / f"eval-{number}") == [changed]
    for steps, export in [(1, "export"), (2, "export-2")]:
        assert job.ran(f"train.set.policy.sampling_steps={steps}", "export={}") == [export]
        assert (
            json.loads((job.out / export / "embodia.json").read_text())["settings"]["sampling_steps"] == steps
        )
    assert job.ran("eval.set.policy.guidance=2", "export={}") == []
    assert job.ran("eval.set.policy.sampling_steps=2") == job.ran("eval.set.policy.sampling_steps=1") == []
    with pytest.raises(embodia.InputError, match="takes only inference settings"):
        job.run("eval.set.policy.chunk=8", dry_run=True)


def test_a_sweep_over_them_trains_once(job, sampled):
    sweep = "train.set.policy.sampling_steps=[1, 3]"
    assert job.ran(sweep, unsure=True) == ["ingest", "train", "eval"]
    assert (job.done.steps, sampled) == ([1], {(1, 1), (3, 1)})
    summary = job.run(sweep)
    assert all(stage["reused"] for stage in summary["stages"])
    rows = {row["name"]: (row["run"], row["scores"]["suite"]["episodes"]) for row in summary["ranking"]}
    assert rows == dict.fromkeys(["sampling_steps=1", "sampling_steps=3"], (str(job.out / "train"), 5))
    unmeasured = [row["name"] for row in summary["ranking"] if row["action_error"] is None]
    assert unmeasured == ["sampling_steps=3"]

    sampled.clear()
    assert (job.ran(sweep, "eval=null"), sampled) == (["eval-2"], {(1, 1), (3, 1)})
    assert len({row["action_error"] for row in job.run(sweep, "eval=null")["ranking"]} - {None}) == 2


def test_the_commands_take_them(job, sampled, tmp_path, capsys):
    job.run("eval=null")
    run, data, recipe = job.out / "train", job.out / "ingest", job.folder / "recipe.yaml"
    options = {
        "model": (job.folder / "model").resolve(),
        "overrides": {"policy.sampling_steps": 3, "policy.execute": 2},
    }

    def score(**overrides):
        sampled.clear()
        embodia.evaluate(run, job.folder / "suite.yaml", tmp_path / "eval", overrides=overrides)
        return set(sampled)

    assert [score(), score(**{"policy.sampling_steps": 4}), score()] == [{(1, 1)}, {(4, 1)}, set()]

    embodia.export(run, tmp_path / "export", overrides={"policy.execute": 3})
    observation = embodia.open_dataset(data)[0].observation(0)
    assert embodia.load_policy(tmp_path / "export").act(observation, "Reach").shape == (3, 1)

    embodia.train(recipe, data, run, **options)
    assert "keep their policy.sampling_steps, policy.execute" in capsys.readouterr().err
    embodia.train(recipe, data, run, steps=2, **options)
    assert [one.spec.settings["sampling_steps"] for one in checkpoints.find(run)] == [1, 3]
