"""Each shipped pipeline, by the installed command with nothing mocked, at a tiny size."""

import json
import shutil
from pathlib import Path

import pytest

from tests import support
from tests.datasets.helpers import write_aloha
from tests.datasets.readers.test_realomni import write_mcap
from tests.simulators.robotwin.stand_in.install import edit

pytestmark = pytest.mark.slow

RECIPE = ["model=tiny", "batch=2", "micro_batch=2", "steps=2", "compile=false", "precision=float32"]
RECIPE += ["policy.chunk=8", "policy.sampling_steps=1", "held_out_windows=2"]
RECIPE += ["policy.robot.view_size=[48, 64]", "policy.robot.canvas=[64, 64]"]
ONE_RANK = ["cluster.nodes=1", "cluster.gpus_per_node=1"]
ONE_EPISODE = ["eval.workers=1", "eval.set.episodes=1", "eval.set.videos=0"]
SHORT_PUSH = [*ONE_EPISODE, "eval.set.tasks=[maniskill-droid:PushCube-v1]", "eval.set.simulator.steps=8"]


def run(name, folder, *keys):
    words = [f"--set={key}" for key in (*(f"train.set.{key}" for key in RECIPE), *keys)]
    return support.embodia_json("run", name, *words, cwd=folder)


def names(printed):
    return [stage["name"] for stage in printed["stages"] if not stage["reused"]]


def robots(printed):
    manifest = json.loads(Path(printed["ranking"][0]["checkpoint"], "checkpoint.json").read_text())
    return {robot["name"]: robot["convention"]["domain"] for robot in manifest["policy"]["robots"]}


@pytest.fixture
def droid_source():
    return f"data.droid.source={support.sample('made-rlds-droid-layout')}"


@pytest.mark.parametrize("name", ["droid", "super-droid"])
def test_droid(name, droid_source, tmp_path):
    planned = support.embodia("run", name, "--dry-run", "--set", droid_source, cwd=tmp_path)
    assert (planned.returncode, list(tmp_path.iterdir())) == (0, []), planned.stderr
    assert f"each of {512 if name == 'super-droid' else 256} ranks" in planned.stderr
    printed = run(name, tmp_path, droid_source, *ONE_RANK, *SHORT_PUSH)
    assert (names(printed), robots(printed)) == (["ingest", "train", "eval"], {"droid": 8})
    assert printed["ranking"][0]["scores"]["maniskill-droid"]["episodes"] == 1


def test_realomni_with_droid(droid_source, tmp_path):
    write_mcap(tmp_path / "realomni/Kitchen/clean_bowl/00001/00001.mcap")
    hands = "train.set.policy.robots.realomni={view_size: [32, 48], canvas: [32, 96]}"
    printed = run("realomni-droid", tmp_path, droid_source, hands, *ONE_RANK, *SHORT_PUSH)
    assert names(printed) == ["ingest-droid", "ingest-realomni", "train", "eval"]
    assert robots(printed) == {"droid": 8, "realomni": 6}
    assert printed["ranking"][0]["scores"]["maniskill-droid"]["episodes"] == 1


def test_own_teleop_with_a_sweep_and_an_export(tmp_path):
    for number in range(3):
        write_aloha(tmp_path / f"recordings/episode_{number}.hdf5", steps=12, seed=number)
    keys = ["train.set.data.held_out=0.3", "train.set.optimizer.lr=[1e-4, 1e-2]", "export.to=diffusers"]
    printed = run("own-teleop", tmp_path, *keys)
    assert names(printed) == ["ingest", "train-lr=0.0001", "train-lr=0.01", "eval", "export"]
    best, other = printed["ranking"]
    assert best["action_error"] < other["action_error"]
    assert (tmp_path / "runs/own-teleop/export/transformer/config.json").exists()

    assert support.embodia("init", cwd=tmp_path).returncode == 0
    (tmp_path / "runs/own-teleop").rename(tmp_path / "runs/pipeline")
    assert names(run("pipeline.yaml", tmp_path, *keys)) == []


def test_robotwin(tmp_path, monkeypatch):
    if not ((installed := support.ROOT / ".tools/robotwin") / ".ready").exists():
        pytest.skip("run `make robotwin-stand-in` first")
    checkout = shutil.copytree(installed / "checkout", tmp_path / "checkout")
    edit(checkout / "task_config/_eval_step_limit.yml", {"stack_blocks_two": 8})
    monkeypatch.setenv("EMBODIA_ROBOTWIN", str(checkout))
    monkeypatch.setenv("EMBODIA_ROBOTWIN_PYTHON", str(installed / "venv/bin/python"))
    shorter = ["data.blocks.episodes=1", "eval.set.variations=[clean]", "eval.select=false"]
    printed = run("robotwin", tmp_path, *shorter, *ONE_RANK, *ONE_EPISODE)
    assert (names(printed), robots(printed)) == (["record", "ingest", "train", "eval"], {"blocks": 17})
    assert printed["ranking"][0]["scores"]["robotwin"]["episodes"] == 1
