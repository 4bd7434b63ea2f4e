"""A job without a suite is ranked on held-out episodes. Of three episodes, these jobs hold out the second."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from embodia.cli import app
from embodia.errors import InputError
from embodia.eval import open_loop
from embodia.training import loop
from tests import support
from tests.datasets.helpers import write_aloha
from tests.eval.test_on_data import joint_errors_by_script


@pytest.fixture
def job(job, monkeypatch):
    job.edit("job.yaml", "eval:\n  suite: suite.yaml\n", "")
    job.done.predicted, predict = [], open_loop.predict
    monkeypatch.setattr(open_loop, "predict", lambda *given: job.done.predicted.append(1) or predict(*given))
    return job


def results(folder):
    return json.loads((folder / "results.json").read_text())


def printed(job, *assignments):
    words = [
        "run",
        str(job.folder / "job.yaml"),
        f"--out={job.out}",
        *(f"--set={one}" for one in assignments),
    ]
    outcome = CliRunner().invoke(app, words)
    assert outcome.exit_code == 0, outcome.exception
    return " ".join(outcome.output.split())


@pytest.mark.slow
def test_the_best_checkpoint_of_all_runs_is_exported_although_it_is_not_the_last(job):
    keys = ["train.set.optimizer.lr=[0.5, 0.9]", "train.set.save_untrained=true", "export={}"]
    assert job.ran(*keys) == ["ingest", "train-lr=0.5", "train-lr=0.9", "eval", "export"]
    errors = {
        str(checkpoint): joint_errors_by_script(checkpoint, job.out / "ingest", [1]).mean()
        for checkpoint in job.out.glob("train-*/checkpoints/step-*")
    }
    scores = results(job.out / "eval")["scores"]
    assert {score["checkpoint"]: score["action_error"] for score in scores} == pytest.approx(errors, rel=1e-5)
    ranking = job.run(*keys)["ranking"]
    for row in ranking:
        assert row["checkpoint"].endswith("step-00000000")  # such rates ruin the model in one step
        assert row["action_error"] == pytest.approx(min(errors.values()), rel=1e-5)
        assert (row["scores"], row["held_out"]["line"]["episodes"]) == ({}, 1)
    exported = joint_errors_by_script(job.out / "export", job.out / "ingest", [1])
    np.testing.assert_allclose(exported, min(errors.values()), rtol=1e-4)
    text = printed(job, *keys)
    assert all(words in text for words in ("beats both baselines", "only a proxy", "tie", "eval/report.html"))


def test_a_rerun_predicts_only_what_is_new(job):
    assert job.ran() == ["ingest", "train", "eval"]
    assert job.ran("eval.workers=3") == []
    assert (job.ran("train.set.steps=2"), len(job.done.predicted)) == (["train", "eval-2"], 1)
    assert sorted(score["step"] for score in results(job.out / "eval-2")["scores"]) == [1, 2]
    assert job.ran("eval.set.policy.sampling_steps=2") == ["eval-3"]
    assert list(results(job.out / "eval-3")["overrides"].values()) == [{"policy.sampling_steps": 2}]
    text = printed(job)
    assert all(words in text for words in ("standing still", "only a proxy", "Checkpoint:"))
    job.out.rename(moved := job.out.with_name("moved"))
    (row,) = job.run(out=moved)["ranking"]
    assert (row["checkpoint"], job.done.predicted) == (str(moved / "train/checkpoints/step-00000001"), [])


@pytest.mark.slow
def test_each_data_set_with_held_out_episodes_is_scored_and_the_first_ranks(job):
    write_aloha(job.folder / "few/episode_0.hdf5", seed=5)
    for number in range(2):
        write_aloha(job.folder / f"more/episode_{number}.hdf5", seed=6 + number)
    job.edit("job.yaml", "data:\n", "data:\n  few: {source: few, card: card.yaml}\n")
    job.edit("job.yaml", "train:", "  more: {source: more, card: card.yaml}\ntrain:")
    assert job.ran(unsure=True)[-3:] == ["train", "eval-line", "eval-more"]
    (row,) = job.run()["ranking"]
    assert list(row["held_out"]) == ["line", "more"]
    assert row["action_error"] == results(job.out / "eval-line")["scores"][0]["action_error"]
    assert job.ran() == []


@pytest.mark.slow
def test_runs_on_more_and_less_data_meet_and_runs_with_other_cards_do_not(job):
    assert job.ran("data.line.limit=[2, 3]")[-2:] == ["train-limit=3", "eval"]
    scored = results(job.out / "eval")
    assert (scored["data"], len(scored["scores"])) == (str(job.out / "ingest-limit=3"), 2)

    flips = "data.line.set.cameras.eye.flip=[null, both]"
    assert job.ran(flips)[-2:] == ["eval-flip=null", "eval-flip=both"]
    assert results(job.out / "eval-flip=both")["data"] == str(job.out / "ingest-flip=both")
    assert "Each run was scored on its own data set" in printed(job, flips)


@pytest.mark.slow
def test_runs_that_share_no_held_out_episode_are_ranked_by_what_training_measured(job):
    job.run("train.set.data.held_out=0")
    parent = job.out / "train"
    keys = [f"train.set.model=[{parent}, {(job.folder / 'model').resolve()}]"]
    assert not any(name.startswith("eval") for name in job.ran(*keys, unsure=True))
    measured, unmeasured = job.run(*keys)["ranking"]
    assert measured["action_error"] == support.metrics(Path(measured["run"]), "action_error")[-1]
    assert (measured["held_out"], unmeasured["action_error"]) == ({}, None)
    assert "share no held-out episode" in printed(job, *keys)


def test_a_single_run_with_nothing_held_out_finishes(job):
    keys = ["train.set.data.held_out=0", "export={}"]
    assert job.ran(*keys) == ["ingest", "train", "export"]
    assert job.ran(*keys) == []
    assert "No episode was held out" in printed(job, *keys)


@pytest.mark.slow
def test_a_run_that_diverges_is_left_out(job, monkeypatch):
    def launch(its, *_, **__):
        if its.recipe.seed == 1:
            raise InputError("It diverged.")
        loop.train(its)

    monkeypatch.setattr("embodia.stages.train.launching.in_this_process", launch)
    ranking = job.run("train.set.seed=[1, 2]")["ranking"]
    assert [(row["name"], list(row["held_out"])) for row in ranking] == [("seed=2", ["line"]), ("seed=1", [])]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{select: true}", "`select` needs a `suite`"),
        ("{set: {episodse: 3}}", "Did you mean 'episodes'"),
        ("{set: {policy.chunk: 3}}", "takes only inference settings"),
    ],
)
def test_a_mistake_in_its_keys_is_told_before_any_work(job, section, message):
    job.edit("job.yaml", "train:", f"eval: {section}\ntrain:")
    with pytest.raises(InputError, match=f"job.yaml, line 5: .*{message}"):
        job.run()
    assert not job.out.exists()
