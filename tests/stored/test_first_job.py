"""The pipeline that every release archived opens whole in this one, also after a move to another folder.

The expected values were written down by that release.
"""

import json

import numpy as np
import pytest

import embodia
from embodia import checkpoints
from embodia.datasets.dataset import Dataset
from embodia.platform.tracking import mlflow_store
from embodia.schema import stable_dump
from tests import support
from tests.datasets import helpers
from tests.stored import archives, stand_ins

OLDEST, *LATER = archives.versions()


@pytest.fixture(params=[OLDEST, *(pytest.param(version, marks=pytest.mark.slow) for version in LATER)])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "home"))
    with archives.own_place(request.param):  # so that nothing is found where it was made
        yield archives.unpack(request.param, tmp_path / "stored")


def expected(stored, key):
    return json.loads((stored / archives.EXPECTED).read_text())[key]


def test_no_release_is_lost():
    assert archives.versions()[:2] == ["0.1.0", "0.2.0"]


def test_the_data_set_holds_its_recordings(stored, tmp_path):
    written = [helpers.write_aloha(tmp_path / f"{seed}.hdf5", steps=12, seed=seed) for seed in range(2)]
    data = Dataset(stored / "out/ingest")
    assert np.array_equal(data.rows["action"], np.concatenate([arrays["action"] for arrays in written]))
    assert (data.embodiment.robot, [*data.tasks.values()]) == ("aloha", ["Fold the towel"])
    assert helpers.numbers_shown(helpers.open_in_lerobot(data.root), "cam_high") == [*range(12)] * 2
    assert embodia.inspect(data.root)["lineage"]["sources"][0]["files"] == [
        "episode_0.hdf5",
        "episode_1.hdf5",
    ]


def test_the_checkpoint_acts_as_it_did(stored):
    actions = archives.first_actions(stored / "out/train")
    np.testing.assert_allclose(actions, expected(stored, "actions"), atol=1e-3)


def test_the_same_settings_are_stored_alike_so_that_results_keep_their_policy(stored):
    spec = checkpoints.find(stored / "out/train")[-1].spec
    assert json.dumps(stable_dump(spec.kind)) == json.dumps(spec.settings)


def test_the_run_goes_on_as_it_would_have(stored, one_rank, monkeypatch):
    stand_ins.for_first_job(monkeypatch, stored / "recordings")
    overrides = {"train.set.steps": 4, "eval": None, "data.towels": {"dataset": stored / "out/ingest"}}
    (stage,) = embodia.run(stored / "job.yaml", stored / "out", overrides=overrides)["stages"]
    assert stage["out"] == str(stored / "out/train")
    assert [event["step"] for event in support.events(stored / "out/train", "started")] == [0, 2]
    assert support.metrics(stored / "out/train") == pytest.approx(expected(stored, "losses"), rel=1e-4)


def test_the_results_open_and_nothing_runs_again(stored, monkeypatch):
    traced = embodia.inspect(stored / "out/eval")
    assert [(one["successes"], one["episodes"]) for one in traced["ranking"]] == [(2, 2)]
    assert [one["state"] for one in traced["policies"] + traced["datasets"]] == ["moved", "moved"]
    stand_ins.for_first_job(monkeypatch, stored / "recordings")
    overrides = {"data.towels": {"dataset": stored / "out/ingest"}}
    done = embodia.run(stored / "job.yaml", stored / "out", overrides=overrides)
    assert [(stage["name"], stage["reused"]) for stage in done["stages"]] == [("train", True), ("eval", True)]


def test_the_mlflow_store_has_its_runs_curves_and_versions(stored, monkeypatch):
    monkeypatch.setenv("EMBODIA_HOME", str(stored / "home"))
    client, experiment = mlflow_store.open_store()
    # Version 0.1.0 named each run after its stage, and gave it no such tag.
    runs = {run.data.tags.get("stage", run.info.run_name): run for run in client.search_runs([experiment])}
    assert len(runs) == 4 and runs.keys() > {"ingest", "train", "eval"}
    assert runs["eval"].data.metrics["best/success"] == 1
    assert len(runs["train"].inputs.dataset_inputs) == 1
    assert [version.tags["step"] for version in client.search_model_versions("name = 'tiny'")] == ["2"]


@pytest.mark.parametrize(
    ("file", "opened"),
    [
        ("ingest/meta/embodia.json", "ingest"),
        ("train/checkpoints/step-00000002/checkpoint.json", "train"),
        ("eval/results.json", "eval"),
    ],
)
def test_a_newer_version_is_refused(stored, file, opened):
    path = stored / "out" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99, "a later key": 1}))
    with pytest.raises(embodia.InputError, match=rf"{path.name} has format version 99.*Upgrade"):
        embodia.inspect(stored / "out" / opened)
