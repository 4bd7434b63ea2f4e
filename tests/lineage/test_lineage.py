"""From a score back to the source files: the real stages, with a toy simulator and without Ray."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from embodia import checkpoints, simulators
from embodia.checkpoints import loading
from embodia.cli import inspect_lineage
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import Generated
from embodia.embodiment import Observation
from embodia.errors import InputError
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.suite import Suite
from embodia.platform.storage import files
from embodia.platform.storage.output import claim
from embodia.platform.tracking import mlflow_store
from embodia.stages.evaluate import Evaluate, eval_policies
from embodia.stages.export import Export
from embodia.stages.ingest import Ingest
from embodia.stages.train import Train, launching
from embodia.tools.inspect.recordings import inspect
from embodia.training import loop
from tests import robots, support
from tests.datasets.helpers import write_aloha
from tests.eval import toy

KEYS = {"batch": 2, "compile": False, "save_every": 1, "save_untrained": False, "data.held_out": 0}
KEYS |= {"optimizer.decay_steps": 9, "optimizer.lr": 0.003, "policy.robot": {"canvas": [96, 96]}}


def in_this_process(patch, robot):
    """The simulator has `robot`, and every policy solves it."""

    class Scenes(toy.Line):
        def observe(self, episodes):
            pictures = {camera.name: np.zeros((16, 16, 3), np.uint8) for camera in robot.cameras}
            return [Observation(pictures, np.zeros(14, np.float32)) for _ in episodes]

    class Simulator(toy.Simulator):
        embodiment = robot

        def start(self, scene_seeds, variation):
            return Scenes(scene_seeds)

    toy.without_ray(patch)
    patch.setattr(simulators, "create", Simulator)
    ones = SimpleNamespace(act=lambda _, situations: np.ones((len(situations), 4, 14)))
    patch.setattr(loading.PolicyCache, "load", lambda *_: ones)
    patch.setattr(launching, "with_ray", lambda job, *_, **__: loop.train(job))
    patch.setattr(launching, "in_this_process", lambda job, *_, **__: loop.train(job))


@pytest.fixture(scope="module")
def made(one_rank, tmp_path_factory):
    """A run that was resumed once, a second that went on from it, and the results of both."""
    root = tmp_path_factory.mktemp("job")
    for number in range(2):
        write_aloha(root / f"raw/episode_{number}.hdf5", steps=12, seed=number)
    (root / "line.yaml").write_text("{tasks: ['toy:line'], episodes: 2, videos: 0}")
    Ingest(root / "raw").run(root / "data")
    with pytest.MonkeyPatch.context() as patch:
        in_this_process(patch, Dataset(root / "data").embodiment)
        for steps in (1, 2):
            Train("tiny", [root / "data"], overrides=KEYS | {"steps": steps}).run(root / "first")
        onward = KEYS | {"steps": 1, "model": str(root / "first")}
        Train("tiny", [root / "data"], overrides=onward).run(root / "second")
        Evaluate([root / "first", root / "second"], root / "line.yaml").run(root / "eval")
    return root


@pytest.fixture
def away(made, tmp_path):
    """Takes a file or folder of the job away until the test ends, and returns where it is meanwhile."""
    taken = {}

    def take(name):
        (hidden := tmp_path / f"away-{len(taken)}").mkdir()
        taken[made / name] = (made / name).rename(hidden / "it")
        return taken[made / name]

    yield take
    for place, hidden in reversed(taken.items()):
        shutil.rmtree(place) if place.is_dir() else place.unlink(missing_ok=True)
        hidden.rename(place)


def states(traced):
    sources = [source for data in traced["datasets"] for source in data["sources"]]
    return [one["state"] for one in traced["policies"] + traced["datasets"] + sources]


def commit():
    if not (support.ROOT / ".git").exists():
        return ""
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=support.ROOT, text=True).strip()


def test_a_score_leads_to_the_checkpoint_recipe_code_data_and_source_files(made):
    traced = inspect(made / "eval")
    assert traced == inspect(made / "eval/results.json")
    assert (traced["kind"], traced["suite"]["tasks"], traced["broken"]) == ("results", ["toy:line"], [])
    *_, first, second = traced["policies"]
    assert second["location"] == str(made / "second/checkpoints/step-00000001")
    assert (second["made_from"], first["step"], first["made_from"]) == (first["identity"], 2, None)
    assert (first["training"]["recipe_name"], first["training"]["recipe"]["optimizer"]["lr"]) == (
        "tiny",
        0.003,
    )
    (data,) = traced["datasets"]
    assert (data["location"], data["episodes"], data["frames"]) == (str(made / "data"), 2, 24)
    assert data["sources"][0]["files"] == ["episode_0.hdf5", "episode_1.hdf5"]
    assert all(commit() in code for (code,) in (traced["code"], first["training"]["code"], data["code"]))
    assert states(traced) == ["ok"] * 5
    text = "\n".join(inspect_lineage.lines(traced))
    assert all(part in text for part in ("solved 2/2", str(made / "raw"), "episode_1.hdf5", commit()))
    assert str(made / "raw") in (made / "eval/report.html").read_text()


def test_a_run_an_export_and_a_data_set_tell_their_part(made, tmp_path, monkeypatch):
    assert [policy["step"] for policy in inspect(made / "first")["policies"]] == [1, 2]
    Export(made / "first", to="diffusers").run(tmp_path / "export")
    traced = inspect(tmp_path / "export")
    assert (traced["kind"], [policy["step"] for policy in traced["policies"]]) == ("export", [2])
    in_this_process(monkeypatch, Dataset(made / "data").embodiment)
    Evaluate([tmp_path / "export"], made / "line.yaml").run(tmp_path / "eval")
    exported, checkpoint = inspect(tmp_path / "eval")["policies"]
    assert (exported["kind"], exported["state"], exported["made_from"]) == (
        "model",
        "ok",
        checkpoint["identity"],
    )
    (source,) = inspect(made / "data")["lineage"]["sources"]
    assert source == traced["datasets"][0]["sources"][0] and source["location"] == str(made / "raw")
    with pytest.raises(InputError, match="Leave out --card, --limit"):
        inspect(made / "first", limit=1)


def test_a_checkpoint_that_was_copied_out_still_tells_when_all_else_is_gone(made, away, tmp_path):
    copy = shutil.copytree(made / "second/checkpoints/step-00000001", tmp_path / "best")
    for name in ("first", "second", "data", "raw"):
        away(name)
    traced = inspect(copy)
    assert states(traced) == ["ok", "gone", "gone", "gone"]
    lost = ["first/checkpoints/step-00000002", "first/base", "data", "raw"]
    assert traced["broken"] == [str(made / name) for name in lost]
    assert f"{made / 'raw'}  [GONE]" in "\n".join(inspect_lineage.lines(traced))


def test_what_changed_is_named(made, away):
    away("raw/episode_0.hdf5"), away("raw/episode_1.hdf5")
    write_aloha(made / "raw/episode_1.hdf5", steps=5)
    away("second/checkpoints/step-00000001")
    shutil.copytree(made / "first/checkpoints/step-00000001", made / "second/checkpoints/step-00000001")
    traced = inspect(made / "eval")
    assert states(traced) == ["ok", "ok", "changed", "ok", "changed"]
    (source,) = traced["datasets"][0]["sources"]
    assert (source["gone"], source["changed"]) == (["episode_0.hdf5"], ["episode_1.hdf5"])
    away("data")
    Ingest(made / "raw").run(made / "data")
    assert inspect(made / "first")["datasets"][0]["state"] == "changed"


def test_a_job_that_moved_as_a_whole_is_found(made, away):
    traced = inspect((moved := away("")) / "eval")
    assert states(traced) == ["moved"] * 5
    assert traced["datasets"][0]["sources"][0]["found"] == str(moved / "raw")


def test_the_identity_is_the_same_wherever_it_was_made(made, tmp_path, monkeypatch):
    in_this_process(monkeypatch, None)
    monkeypatch.setattr("embodia.lineage.records.code_version", lambda: "9.9")
    data, first = (shutil.copytree(made / name, tmp_path / f"other-{name}") for name in ("data", "first"))
    Train("tiny", [data], overrides=KEYS | {"steps": 1, "model": str(first)}).run(tmp_path / "again")
    (again,), (second,) = checkpoints.of_run(tmp_path / "again"), checkpoints.of_run(made / "second")
    assert again.identity == second.identity != checkpoints.of_run(first)[0].identity
    Train("tiny", [data], overrides=KEYS | {"steps": 3}).run(first)
    earlier, later = checkpoints.of_run(first)[-1].manifest.training.code
    assert commit() in earlier and later == "9.9"


def test_mlflow_leads_from_a_score_to_the_same_places_and_copies_nothing(made):
    client, experiment = mlflow_store.open_store()
    (scored,) = client.search_runs([experiment], f"params.out = '{made / 'eval'}'")
    links = [uri.split("/")[1:] for key, uri in scored.data.tags.items() if key.startswith("policy.")]
    versions = sorted((client.get_model_version(*link) for link in links), key=lambda one: one.source)
    names = ["first/checkpoints/step-00000001", "first/checkpoints/step-00000002"]
    assert [one.source for one in versions] == [
        str(made / n) for n in (*names, names[0].replace("first", "second"))
    ]
    resumed = [
        one for one in client.search_model_versions("name = 'tiny'") if one.source == versions[0].source
    ]
    assert len(resumed) == 1
    assert f"(#/models/tiny/versions/{versions[1].version})" in scored.data.tags["mlflow.note.content"]
    tags, run = versions[1].tags, client.get_run(versions[1].run_id)
    assert (tags["success.line"], tags["sources"]) == ("1.000", str(made / "raw"))
    assert (run.data.params["optimizer.lr"], run.data.tags["mlflow.source.git.commit"]) == ("0.003", commit())
    for one in (run, scored):
        (used,) = one.inputs.dataset_inputs
        assert json.loads(used.dataset.source) == {"uri": str(made / "data")}
        assert json.loads(used.dataset.profile)["sources"] == [str(made / "raw")]
    assert client.list_artifacts(run.info.run_id) == []


@pytest.mark.parametrize(
    ("file", "asked"),
    [
        ("eval/results.json", "eval"),
        ("first/checkpoints/step-00000001/checkpoint.json", "first"),
        ("data/.embodia/sources.json", "eval"),
    ],
)
def test_a_newer_format_is_refused(made, away, file, asked):
    (made / file).write_text(json.dumps(json.loads(away(file).read_text()) | {"version": 2, "news": 1}))
    with pytest.raises(InputError, match=r"format version 2; .* Upgrade"):
        inspect(made / asked)


def test_watching_opens_each_checkpoint_once(made, tmp_path, monkeypatch):
    in_this_process(monkeypatch, Dataset(made / "data").embodiment)
    run, opened, resolve = shutil.copytree(made / "first", tmp_path / "run"), [], eval_policies.resolve
    late, looks = checkpoints.step_folder(run, 2).rename(tmp_path / "late"), iter(range(3))

    def sleep(_):
        if next(looks, None) is None:
            late.rename(checkpoints.step_folder(run, 2))

    monkeypatch.setattr(
        eval_policies, "resolve", lambda name, **more: opened.append(name) or resolve(name, **more)
    )
    monkeypatch.setattr(eval_policies, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: 0))
    rounds = eval_policies.PolicyFinder(ResolvedSuite.open(Suite(tasks=("toy:line",)))).watch([str(run)])
    assert [[policy.step for policy in policies] for policies in rounds] == [[1], [1, 2]]
    assert opened == [str(checkpoints.step_folder(run, step)) for step in (1, 2)]


@pytest.mark.slow
def test_links_into_s3_are_followed(made, s3_path):
    for number in range(2):
        files.upload(made / f"raw/episode_{number}.hdf5", s3_path / f"raw/episode_{number}.hdf5")
    Ingest(str(s3_path / "raw")).run(str(s3_path / "data"))
    files.upload(made / "raw/episode_0.hdf5", s3_path / "raw/episode_1.hdf5")
    (source,) = inspect(str(s3_path / "data"))["lineage"]["sources"]
    assert (source["location"], source["changed"]) == (str(s3_path / "raw"), ["episode_1.hdf5"])
    for file in filter(Path.is_file, (checkpoint := checkpoints.step_folder(made / "first", 1)).rglob("*")):
        files.upload(file, s3_path / "best" / str(file.relative_to(checkpoint)))
    assert states(inspect(str(s3_path / "best"))) == ["ok"] * 3


def test_an_unfinished_output_is_not_taken_for_recordings(tmp_path):
    with claim(tmp_path, "train", {}), pytest.raises(InputError, match="nothing finished yet"):
        inspect(tmp_path)


def test_generated_episodes_lead_to_the_checkpoint_that_made_them(made, away, tmp_path):
    maker, rng = checkpoints.of_run(made / "first")[-1], np.random.default_rng(0)
    about = {"mode": "policy", "data": "/real", "fingerprint": "f1", "episode": 0, "state": "absent"}
    origin = Generated(checkpoint=str(maker.path), identity=maker.identity, **about)
    real = [robots.episode(robots.LIBERO, 4, (16, 16), "Push", rng) for _ in range(3)]
    robots.write(
        tmp_path / "mixed", robots.LIBERO, [real[0], *(replace(e, generated=origin) for e in real[1:])]
    )
    away("first")
    (line,) = inspect_lineage.of_dataset(inspect(tmp_path / "mixed")["lineage"])
    assert f"2 episodes by {maker.path}  [GONE] in mode policy from /real" in line
