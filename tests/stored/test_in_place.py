"""Each archive since 0.2.0, unpacked where it was made, as a user's files lie after an upgrade.

An archive holds the commands that made it, and the expected values, as its own release wrote them down.
"""

import contextlib
import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import embodia
from embodia.datasets.clicks import Clicks
from embodia.platform import tracking
from embodia.platform.tracking import mlflow_store
from tests import support
from tests.datasets import helpers
from tests.stored import archives, commands, stand_ins

VERSIONS = archives.versions()[1:]
slow = pytest.mark.slow


@pytest.fixture(params=VERSIONS)
def expected(request, tmp_path, monkeypatch):
    """The archive is the current folder, and this is its expected.json."""
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "home"))
    with archives.own_place(request.param) as folder, contextlib.chdir(folder):
        archives.unpack(request.param, folder)
        yield json.loads(Path(archives.EXPECTED).read_text())


@pytest.fixture
def without_a_cluster(expected, one_rank, monkeypatch):
    stand_ins.for_later_jobs(monkeypatch, "recordings")
    monkeypatch.setattr(tracking, "run", lambda *_: contextlib.nullcontext(mock.MagicMock(id=None)))


def assert_holds(now, then, where=""):
    """A later release may add fields, and another processor may round otherwise."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{where}/{key}"
            assert_holds(now[key], value, f"{where}/{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, values in enumerate(zip(now, then, strict=True)):
            assert_holds(*values, f"{where}/{index}")
    else:
        assert now == (pytest.approx(then, rel=1e-3, abs=1e-3) if isinstance(then, float) else then), where


def test_every_data_set_holds_its_episodes(expected):
    for name, episodes in expected["datasets"].items():
        now = archives.episodes_of(name)
        for episode, then in zip(now, episodes, strict=True):
            for camera, brightness in then.pop("brightness").items():  # decoders differ by a level
                assert episode["brightness"][camera] == pytest.approx(brightness, abs=1.5), name
        assert_holds(now, episodes, name)


def test_edits_and_clicks_are_those_that_were_made(expected, tmp_path):
    data = embodia.open_dataset("data/curated")
    assert data.kept.tolist() == [1, 2, 3, 5]  # 0 was dropped, and 4 is gone from its source
    recorded = helpers.write_aloha(tmp_path / "1.hdf5", steps=12, seed=11)
    assert np.array_equal(data[1].actions, recorded["action"][2:11])
    assert list(map(helpers.number_in, data[1].pictures("cam_high"))) == [*range(2, 11)]
    assert [subtask.start for subtask in data[1].subtasks] == [0, 4]
    assert (data[2].task, data[2].success, data.edits.having("held_out")) == ("Fold the cloth", False, [3])
    [click] = Clicks.read(data.root).objects(3, "cam_high")["robot"].clicks
    assert (click.frame, click.x, click.y) == (4, 0.25, 0.5)


def test_copies_and_corrections_say_where_they_come_from(expected):
    assert [one["copy_of"]["episode"] for one in archives.episodes_of("data/augmented")] == [1, 2, 3, 5]
    [original], [replay] = archives.episodes_of("data/expert"), archives.episodes_of("data/replays")
    assert replay["copy_of"]["mode"] == "replay under camera"
    assert replay["subtasks"] == original["subtasks"] and len(original["subtasks"]) == 2
    assert {one["generated"]["mode"] for one in archives.episodes_of("data/imagined")} == {"policy"}
    [driven] = archives.episodes_of("drive")
    [(start, end)] = driven["by_person"]
    assert 0 < start < end == driven["frames"]


def test_every_result_leads_back_to_intact_policies_and_data(expected):
    found = [results for results in Path().glob("**/results.json") if results.parts[0] != "home"]
    assert len(found) > 5
    for results in found:
        traced = embodia.inspect(results)
        # One of the recordings in `sessions` was deleted on purpose.
        broken = [place for place in traced["broken"] if Path(place).name != "sessions"]
        assert (traced["kind"], broken) == ("results", []), results


def test_the_page_on_formats_gives_the_versions_in_the_newest_archive(tmp_path):
    page = (support.ROOT / "docs/reference/formats.md").read_text()
    documented = {name: int(number) for name, number in re.findall(r"^\| `(\S+)` \| (\d+) \|", page, re.M)}
    patterns = {name: "**/" + re.sub("[A-Z]+", "*", name) for name in documented}
    folder = archives.unpack(VERSIONS[-1], tmp_path)
    versions = {}
    for file in [*folder.rglob("*.json"), *folder.rglob("*.jsonl")]:
        text = file.read_text()
        values = json.loads(text.partition("\n")[0] if file.suffix == ".jsonl" else text)
        if isinstance(values, dict) and isinstance(values.get("version"), int):
            versions[file] = values["version"]
    for name, number in documented.items():
        assert {versions.get(file) for file in folder.glob(patterns[name])} == {number}, name
    assert versions.keys() == {file for pattern in patterns.values() for file in folder.glob(pattern)}


@slow
@pytest.mark.usefixtures("without_a_cluster")
def test_every_policy_and_planner_acts_as_it_did(expected):
    for name, actions in expected["policies"].items():
        assert_holds(archives.first_actions(name).tolist(), actions, name)
    assert {name: archives.first_answer(name) for name in expected["planners"]} == expected["planners"]
    assert archives.first_answer("./models/planner") not in expected["planners"].values()  # the untuned one


@slow
@pytest.mark.usefixtures("without_a_cluster")
def test_every_command_finds_its_work_done(expected):
    def stored():
        files = helpers.contents(Path())
        return {name: files[name] for name in files if not name.endswith(("report.html", "results.json"))}

    before = stored()
    for out, command in expected["commands"].items():
        assert_holds(commands.give(command), command["result"], out)
    after = stored()
    assert [name for name in before | after if before.get(name) != after.get(name)] == []


@slow
@pytest.mark.usefixtures("without_a_cluster")
def test_every_run_goes_on_as_if_it_had_never_stopped(expected):
    for folder, run in expected["runs"].items():
        commands.give(expected["commands"][run["out"]], overrides=run["more"])
        assert [event["step"] for event in support.events(Path(folder), "started")] == [0, 2], folder
        assert support.metrics(Path(folder)) == pytest.approx(run["losses"], rel=1e-3, abs=1e-5), folder


@slow
@pytest.mark.usefixtures("without_a_cluster")
def test_trials_and_derived_data_sets_are_added_to(expected):
    table = Path("results/drive/trials.csv")
    before = table.read_text().splitlines()
    commands.give(expected["commands"]["results/drive"], trials=3)
    after = table.read_text().splitlines()
    assert (after[: len(before)], len(after)) == (before, len(before) + 2)

    first = archives.episodes_of("data/imagined")
    commands.give(expected["commands"]["data/imagined"], limit=2)
    *kept, _ = archives.episodes_of("data/imagined")
    assert kept == first


@slow
def test_records_that_never_reached_mlflow_are_sent(expected, monkeypatch):
    monkeypatch.setenv("EMBODIA_HOME", str(Path("home").absolute()))
    client, experiment = mlflow_store.open_store()
    before = {run.info.run_id for run in client.search_runs([experiment])}
    tracking.catch_up()
    [sent] = [run for run in client.search_runs([experiment]) if run.info.run_id not in before]
    assert (sent.data.tags["stage"], sent.info.status) == ("eval", "FINISHED")
    assert sent.data.metrics["best/success"] == 1
