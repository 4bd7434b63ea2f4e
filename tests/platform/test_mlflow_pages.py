"""The names of runs in MLflow, and its real pages in Chromium."""

import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from embodia.platform import tracking
from embodia.platform.tracking import mlflow_store
from tests import browser, support

RUN_LINKS = """[...document.querySelectorAll('.ag-row a[href*="/runs/"]')]"""


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The store of version 0.1.0, which has a pipeline's run called "train", and two later trainings."""
    with tarfile.open(support.ROOT / "tests/stored/0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "home"))

    def train(folder):
        with tracking.run("train", {"recipe": "tiny"}, Path(folder)) as run:
            run.log_metrics([(step, {"loss": 1 / step}) for step in (1, 2, 3)])

    train("/runs/week-1")
    with tracking.run("run", {"train.recipe": "tiny"}, Path("/runs/towels")):
        with tracking.run("ingest", {}):
            pass
        train("/runs/towels/train")


def test_runs_are_named_after_their_folders_and_tagged_with_their_stage(store):
    client, experiment = mlflow_store.open_store()
    tagged = client.search_runs([experiment], "tags.stage != ''")
    stages = {run.info.run_name: run.data.tags["stage"] for run in tagged}
    assert stages == {"week-1": "train", "towels": "run", "ingest": "ingest", "towels/train": "train"}


@pytest.fixture
def url(store):
    with subprocess.Popen([support.EMBODIA, "ui", "--port", "0", "--json"], stdout=subprocess.PIPE) as ui:
        try:
            yield json.loads(ui.stdout.readline())["url"]
        finally:
            ui.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("is_bare", [False, True], ids=["printed address", "bare address"])
def test_ui_opens_on_the_curves_of_training_runs_and_a_click_stays_among_them(url, tmp_path, is_bare):
    with browser.chromium(tmp_path / "profile") as chromium:
        tab = browser.Tab(chromium, url.partition("#")[0] if is_bare else url)
        for legend in ("week-1 (loss)", "towels/train (loss)"):
            tab.wait_for(legend)
        names = tab.run(f"{RUN_LINKS}.map(link => link.innerText).join()").split(",")
        assert set(names) == {"towels/train", "week-1", "train"}
        assert "Welcome to MLflow Assistant" not in tab.text

        tab.run(f"{RUN_LINKS}.find(link => link.innerText == 'week-1').click()")
        tab.wait_for("About this run")
        assert "Model metrics" in tab.text
        assert "Model registry" in tab.text  # the GenAI view has prompts in its place
