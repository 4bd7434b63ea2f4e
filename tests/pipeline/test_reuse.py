import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embodia.errors import InputError
from embodia.platform.storage.copies import local_copy
from embodia.platform.storage.files import location
from embodia.platform.storage.output import claim
from embodia.stages.ingest import converting
from embodia.training import loop
from tests import support
from tests.datasets.helpers import column, contents, convert, numbered, write_aloha

NO_SUITE = "eval=null"


def test_a_rerun_does_only_what_a_changed_setting_needs(job):
    assert job.ran() == ["ingest", "train", "eval"]
    first = contents(job.out)
    assert job.ran("train.workers=2", "eval.workers=3", "train.set.micro_batch=1") == []

    job.edit("suite.yaml", "episodes: 5", "episodes: 10")
    assert (job.ran(), job.done.played) == (["eval-2"], [*range(1_000_005, 1_000_010)])
    assert json.loads((job.out / "eval-2/results.json").read_text())["scores"][0]["episodes"] == 10
    job.edit("suite.yaml", "episodes: 10", "episodes: 5")

    job.edit("recipe.yaml", "lr: 1e-3", "lr: 2e-3")
    assert job.ran() == ["train-2", "eval-3"]
    job.edit("recipe.yaml", "lr: 2e-3", "lr: 0.001")
    assert job.ran() == []
    assert first.items() <= contents(job.out).items()

    assert (job.ran("train.set.steps=2"), len(job.done.played)) == (["train", "eval-4"], 5)
    assert [start["step"] for start in support.events(job.out / "train", "started")] == [0, 1]
    assert job.ran() == []
    job.out.rename(moved := job.out.with_name("moved"))
    (place,) = job.run(out=moved)["ranking"]
    assert (place["checkpoint"], job.done.played) == (str(moved / "train/checkpoints/step-00000001"), [])


def test_a_changed_source_reruns_what_depends_on_it(job, tmp_path):
    recordings = job.folder / "recordings"
    job.run()
    first = contents(job.out)
    (recordings / "notes.txt").write_text("No episode is read from this.")
    assert job.ran() == []

    os.utime(recordings / "episode_1.hdf5", (1, 1))
    assert (job.ran(unsure=True), job.done.converted) == (["ingest-2"], ["episode_1"])

    pictures = np.array([numbered(step) for step in (0, 1, 2, 3, 5, 4)])  # no statistic shows this
    write_aloha(recordings / "episode_1.hdf5", seed=1, observations__images__cam_high=pictures)
    assert (job.ran(), job.done.converted) == (["ingest-3", "train-2", "eval-2"], ["episode_1"])

    (recordings / "episode_0.hdf5").unlink()
    write_aloha(recordings / "episode_3.hdf5", seed=3)
    assert (job.ran(NO_SUITE), job.done.converted) == (["ingest-4", "train-3", "eval-3"], ["episode_3"])
    convert(recordings, tmp_path / "afresh", card=str(job.folder / "card.yaml"))
    assert contents(job.out / "ingest-4") == contents(tmp_path / "afresh")
    assert first.items() <= contents(job.out).items()

    job.edit("card.yaml", "source: action", "source: observations/qvel")
    assert [stage["reused"] for stage in job.run(NO_SUITE, dry_run=True)["stages"]] == [False] * 3


def test_data_sets_of_several_kinds_mix_by_name_and_weight(job, tmp_path):
    job.run(NO_SUITE)
    ready = shutil.copytree(job.out / "ingest", job.folder / "ready")
    (ready / "meta/embodia.json").unlink()
    (job.folder / "ready.yaml").write_text(
        "{format: lerobot, robot: b, fps: 20, action: [{name: x, size: 1, meaning: other, source: action}]}"
    )
    job.edit(
        "job.yaml", "train:", "    weight: 3\n  other: {dataset: ready, card: ready.yaml, weight: 1}\ntrain:"
    )
    written = job.ran(NO_SUITE, "train.set.policy.robots.other={canvas: [32, 48]}")
    assert written == ["train-2", "eval-line", "eval-other"]
    manifest = json.loads((job.out / "train-2/checkpoints/step-00000001/checkpoint.json").read_text())
    robots = [(robot["name"], robot["convention"]["canvas"]) for robot in manifest["policy"]["robots"]]
    assert robots == [("line", [32, 32]), ("other", [32, 48])]
    request = json.loads((job.out / "train-2/.embodia/job.json").read_text())["request"]
    assert request["data"]["weights"] == [3, 1]


def test_an_interrupted_job_goes_on_and_a_deleted_stage_is_made_again(job, monkeypatch):
    longer = ["train.set.steps=2", "train.set.save_every=1", "export.to=diffusers"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Reporter, "asked_to_stop", lambda _: True)
        patch.setattr(
            "embodia.stages.train.launching.in_this_process", lambda its, *_, **__: _then_ctrl_c(its)
        )
        job.run(*longer)
    assert job.ran(*longer) == ["train", "eval", "export"]
    assert [start["step"] for start in support.events(job.out / "train", "started")] == [0, 1]
    assert (job.out / "export/transformer/config.json").exists()
    shutil.rmtree(job.out / "ingest")
    assert job.ran(*longer, unsure=True) == ["ingest"]
    # The checkpoint of step 1 was on its way to step 2, with that schedule.
    assert job.run(NO_SUITE, dry_run=True)["stages"][1]["out"] == str(job.out / "train-2")


def test_a_run_that_was_cut_short_is_no_shorter_run(job, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Reporter, "asked_to_stop", lambda _: True)
        patch.setattr(
            "embodia.stages.train.launching.in_this_process", lambda its, *_, **__: _then_ctrl_c(its)
        )
        job.run(NO_SUITE, "train.set.steps=2")
    assert job.run(NO_SUITE, dry_run=True)["stages"][1]["out"] == str(job.out / "train-2")


def test_a_source_that_is_relabelled_is_ingested_again(job):
    source = convert(job.folder / "recordings", job.folder / "theirs", task="Fold").out
    theirs = [NO_SUITE, f"data.line={{source: '{source}'}}", "train.set.policy.robot={canvas: [32, 32]}"]
    job.run(*theirs)
    table = pq.read_table(file := source / "meta/episodes/chunk-000/file-000.parquet")
    failed = pa.array([False, True, True])
    pq.write_table(table.set_column(table.column_names.index("success"), "success", failed), file)
    assert [stage["reused"] for stage in job.run(*theirs, dry_run=True)["stages"]] == [False] * 3


def test_an_episode_that_crashed_its_worker_is_tried_again(job, monkeypatch):
    def crashing(converter, tasks, workers):
        return [converting._crashed(tasks[0]), *map(converter, tasks[1:])]

    with monkeypatch.context() as patch:
        patch.setattr(converting, "spread", crashing)
        job.run(NO_SUITE)
    assert (job.ran(NO_SUITE), job.done.converted) == (["ingest-2", "train-2", "eval-2"], ["episode_0"])
    assert job.ran(NO_SUITE) == []


def _then_ctrl_c(its):
    loop.train(its)
    raise KeyboardInterrupt


def test_a_sweep_shares_its_stages_and_ends_in_one_ranking(job):
    job.run(NO_SUITE)
    rates = "train.set.optimizer.lr=[1e-3, 0.5]"
    assert job.ran(NO_SUITE, rates) == ["train-lr=0.5", "eval-2"]
    errors = {"lr=0.001": job.out / "train", "lr=0.5": job.out / "train-lr=0.5"}
    scores = json.loads((job.out / "eval-2/results.json").read_text())["scores"]
    by_checkpoint = {score["checkpoint"]: score["action_error"] for score in scores}
    errors = {name: by_checkpoint[f"{run}/checkpoints/step-00000001"] for name, run in errors.items()}
    assert len(set(errors.values())) == 2
    ranking = job.run(NO_SUITE, rates)["ranking"]
    assert [(row["name"], row["action_error"]) for row in ranking] == sorted(
        errors.items(), key=lambda e: e[1]
    )

    (job.folder / "dark.yaml").write_text('{tasks: ["toy:line"], variations: [dark], episodes: 1, videos: 0}')
    job.edit("job.yaml", "suite.yaml", "[suite.yaml, dark.yaml]")
    assert job.ran(rates) == ["eval-suite", "eval-dark"]
    scored, ranking = json.loads((job.out / "eval-suite/results.json").read_text()), job.run(rates)["ranking"]
    assert [row["checkpoint"] for row in ranking] == [one["checkpoint"] for one in scored["ranking"]]
    assert [[one["episodes"] for one in row["scores"].values()] for row in ranking] == [[5, 1], [5, 1]]
    assert job.ran(NO_SUITE, "train.set.optimizer.lr=0.5") == ["eval-3"]

    stages = job.run(NO_SUITE, "train.set.steps=[1, 2]", "data.line.limit=[3, 2]", dry_run=True)["stages"]
    assert [(stage["name"], stage["reused"]) for stage in stages] == [
        ("ingest-limit=3", True),
        ("ingest-limit=2", False),
        ("train-steps=1,limit=3", True),
        ("train-steps=1,limit=2", False),
        ("train-steps=2,limit=3", False),
        ("train-steps=2,limit=2", False),
        ("eval", False),
    ]


def test_a_run_that_diverges_does_not_end_the_sweep(job, monkeypatch):
    def launch(its, *_, **__):
        if its.recipe.seed == 1:
            raise InputError("It diverged.")
        loop.train(its)

    monkeypatch.setattr("embodia.stages.train.launching.in_this_process", launch)
    ranking = job.run("train.set.seed=[1, 2]")["ranking"]
    assert [(row["name"], row["failure"]) for row in ranking] == [
        ("seed=2", None),
        ("seed=1", "It diverged."),
    ]
    with pytest.raises(InputError, match="diverged"):
        job.run("train.set.seed=1")


def test_a_second_command_on_one_output_is_refused(job):
    with claim(job.out, "run", {}), pytest.raises(InputError, match="Another command"):
        job.run()
    assert [path.name for path in job.out.iterdir()] == [".embodia"]


@pytest.mark.slow
def test_sources_and_outputs_may_lie_in_s3(job, s3_path, tmp_path):
    def upload(name):
        (s3_path / "recordings" / name).write_bytes((job.folder / "recordings" / name).read_bytes())

    for number in range(3):
        upload(f"episode_{number}.hdf5")
    job.edit("job.yaml", "source: recordings", f"source: '{s3_path}/recordings'")
    out = f"{s3_path}/out"
    assert job.ran(out=out) == ["ingest", "train", "eval"]
    upload("episode_0.hdf5")  # the same bytes, so the same ETag
    assert job.ran(out=out) == []
    assert (job.ran("eval.set.episodes=10", out=out), len(job.done.played)) == (["eval-2"], 5)

    changed = write_aloha(job.folder / "recordings/episode_2.hdf5", seed=9)
    upload("episode_2.hdf5")
    assert job.ran(NO_SUITE, out=out) == ["ingest-2", "train-2", "eval-3"]
    assert job.done.converted == ["episode_2"]
    copy = local_copy(location(out) / "ingest-2")
    assert column(copy, "action")[-6:].tolist() == changed["action"][:, 0].tolist()
