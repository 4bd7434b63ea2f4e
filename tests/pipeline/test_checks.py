import re

import pytest
from typer.testing import CliRunner

from embodia.cli import app
from embodia.errors import InputError
from embodia.pipeline import running as pipeline
from embodia.pipeline import sweep
from embodia.pipeline.keys import Keys
from embodia.platform.config import settings
from tests.datasets.helpers import write_aloha, write_video

RECIPE, CARD, SUITE = "  recipe: recipe.yaml\n", "    card: card.yaml\n", "  suite: suite.yaml\n"


def variants(name, *assignments):
    return sweep.variants(Keys(name, settings.parse_overrides(assignments)))


@pytest.mark.parametrize(
    ("line", "more", "message"),
    [
        (CARD, "    limt: 3", "line 5: data.line.limt: .*Did you mean 'limit'"),
        (CARD, "    episodes: 3", "line 2: data.line: `episodes` does not go with `source`"),
        (CARD, "    set: {fsp: 3}", "line 5: fsp: .*Did you mean 'fps'"),
        (CARD, "    set: {cameras.eey.flip: both}", "line 5: cameras.eey.flip: .*Did you mean 'eye'"),
        (CARD, "    set: {action.x.source: acton}", "line 2: data.line: No episode .*Did you mean 'action'"),
        (CARD, "    set: {fps: 30}", "line 9: eval.suite: .*toy:line: the rate is 30 Hz against 20"),
        (CARD, "  two: {source: ./missing}", r"line 5: data.two: .*my job \[1\]/missing does not exist"),
        (CARD, "  two: {dataset: recordings}", "line 5: data.two: .* not a finished LeRobot data set"),
        (CARD, "  two: {source: recordings, weight: 1}", "line 1: data: line has no `weight`"),
        (CARD, "  a/b: {source: recordings}", "line 1: data: 'a/b' becomes part of a folder's name"),
        (RECIPE, "  set:\n    optimizer:\n      rl: 1", "line 9: optimizer.rl: there is no such key"),
        (RECIPE, "  set:\n    seed: 1\n    batch: [2, many]", "line 9: batch: .*integer"),
        (
            RECIPE,
            "  set:\n    policy.chunk: 8\n    policy: {chunk: 4}",
            "line 9: 'train.set.policy.chunk' is given twice",
        ),
        (RECIPE, "  set: {model: ./missing}", "line 5: train: .*missing does not exist"),
        (RECIPE, "  set: {policy.robot.cameras: [eey]}", "line 5: train: .*Did you mean 'eye'"),
        (RECIPE, "  set: {policy.robots.lnie: {}}", "line 5: train: .*Did you mean 'line'"),
        (RECIPE, "  set: {memory_gib: 0.0001}", "line 5: train: This machine is too small"),
        (RECIPE, "  workers: 3", "line 5: train: A batch of 2 is too small for 3 workers"),
        (RECIPE, f"  set: {{seed: {[*range(300)]}}}", "line 7: train.set.seed: the lists make 300 runs"),
        (SUITE, "  set: {episodes: [5, 10]}", "line 9: episodes: .*integer"),
        (SUITE, "  set: {variations: [drak]}", "line 7: eval: .*Did you mean 'dark'"),
        (SUITE, "export: {to: lerobot, embodiment: lnie}", "line 9: export: .*Did you mean 'line'"),
        (SUITE, "cluster: {nodes: 1, gpus_per_node: 1, gpu: 1080}", "line 9: cluster.gpu: .*no figures"),
        (SUITE, "cluster: {nodes: 1}", "line 9: cluster.gpus_per_node: this key is required"),
        (SUITE, "cluster: {nodes: 1, gpus_per_node: 2, gpu_memory: 1e-4}", "line 9: cluster: .*does not fit"),
    ],
    ids=lambda value: value.strip()[:30],
)
def test_a_mistake_is_told_with_its_line_before_anything_is_written(job, line, more, message):
    job.edit("job.yaml", line, f"{line}{more}\n")
    with pytest.raises(InputError, match=f"^{re.escape(str(job.folder))}/job.yaml, {message}"):
        job.run()
    assert not job.out.exists()


@pytest.mark.parametrize(("more", "gib"), [("", 20.7), (", gpu_memory: 10", 9)])
def test_the_estimate_is_for_the_clusters_gpu(job, capsys, more, gib):
    """Training may take 90% of a GPU's memory, and a 4090 has 23 GiB free."""
    job.run(f"cluster={{nodes: 1, gpus_per_node: 1, gpu: 4090{more}}}", dry_run=True)
    assert re.search(f"of {gib} GiB on one rank, and .* hours on RTX-4090s", capsys.readouterr().err)


def test_a_mix_whose_robots_would_share_action_heads_is_refused_before_ingest(job):
    with pytest.raises(InputError, match="two and line are different embodiments"):
        job.run("data.two.source=my job [1]/recordings", "train.set.policy.robot.domain=8")
    assert not job.out.exists()


def test_a_sweep_without_a_suite_needs_held_out_episodes(job):
    with pytest.raises(InputError, match="on held-out episodes, and there are none"):
        job.run("eval=null", "train.set.seed=[1, 2]", "train.set.data.held_out=0")


def test_a_recorded_job_is_foretold_whole(tmp_path):
    keys = {"data.varied": {"record": "maniskill:PushCube-v1", "replay": "pushcube"}, "export": {}}
    stages = pipeline.run("demo", tmp_path / "out", dry_run=True, overrides=keys).summary["stages"]
    assert [stage["name"] for stage in stages] == [
        *("record-pushcube", "ingest-pushcube", "record-varied", "ingest-varied"),
        *("train", "eval", "export"),
    ]
    with pytest.raises(InputError, match="the rate is 20 Hz against 15"):
        pipeline.run("demo", tmp_path / "out", overrides={"eval.suite": "maniskill-droid"})


def test_a_dry_run_writes_nothing_and_a_real_one_drafts_a_missing_card(job, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBODIA_HOME", str(tmp_path / "home"))
    write_video(
        job.folder / "plain/one/front.mp4", write_aloha(tmp_path / "a.h5")["observations/images/cam_high"]
    )
    (job.folder / "plain/one/log.csv").write_text("a,b\n" + "1,2\n" * 6)
    before = set(tmp_path.rglob("*"))
    assert [stage["reused"] for stage in job.run(dry_run=True)["stages"]] == [False] * 3
    job.edit("job.yaml", f"source: recordings\n{CARD}", "source: plain\n")
    with pytest.raises(InputError, match="Give it a `card`"):
        job.run(dry_run=True)
    assert set(tmp_path.rglob("*")) == before
    with pytest.raises(InputError, match="add card: "):
        job.run()
    assert set(tmp_path.rglob("*")) - before == {job.folder / "line.card.yaml"}


def test_a_path_starts_from_where_it_was_written(tmp_path, monkeypatch):
    for folder in ("jobs/lerobot", "jobs/recipes/base", "elsewhere/raw/monday"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    monkeypatch.chdir(tmp_path / "elsewhere")
    (tmp_path / "jobs/recipes/r.yaml").write_text("{model: base, batch: 1, steps: 1, optimizer: {lr: 1}}")
    sources = ["raw/monday", "../shared", "~/raw", "lerobot/pusht", "s3://lab/raw"]
    lines = [f"  d{number}: {{source: {source}, card: droid}}" for number, source in enumerate(sources)]
    text = "\ufeffdata:\r\n" + "\r\n".join(lines) + "\r\ntrain: {recipe: recipes/r.yaml}\r\n"
    (tmp_path / "jobs/job.yaml").write_bytes(text.encode())
    (found,) = variants("../jobs/job.yaml", "data.new.source=raw/monday")
    assert [data.source.removeprefix(f"{tmp_path}/") for data in found.pipeline.data.values()] == [
        *("jobs/raw/monday", "shared", "me/raw", "lerobot/pusht", "s3://lab/raw"),
        "elsewhere/raw/monday",
    ]
    assert (found.pipeline.data["d0"].card, found.recipe.model) == ("droid", f"{tmp_path}/jobs/recipes/base")


@pytest.mark.parametrize(
    ("assignments", "names"),
    [
        (["train.set.policy.robot.canvas=[32, 48]", "train.set.optimizer.betas=[0.8, 0.9]"], [""]),
        (["train.set.data.tasks=[push, pull]", "train.set.policy.robots.a.cameras=[top, side]"], [""]),
        (["eval.set.variations=[light, camera]", "eval.suite=[pushcube, maniskill]"], [""]),
        (["train.set.policy.robot.canvas=[[32, 48], [64, 64]]"], ["canvas=32+48", "canvas=64+64"]),
        (["train.set.data.tasks=[[push], null]"], ["tasks=push", "tasks=null"]),
        (["train.set.policy.chunk=[4, 8, 4]"], ["chunk=4", "chunk=8"]),
        (["train.recipe=[tiny, own-robot]"], ["recipe=tiny", "recipe=own-robot"]),
        (["train.set.model=[/runs/a/train, /runs/b/train]"], ["model=a-train", "model=b-train"]),
        (["train.set=[{batch: 2, seed: 1}, {}]"], ["set=batch=2+seed=1", "set=none"]),
        (
            ["train.set.seed=[1, 2]", "data.pushcube.seed=[5]"],
            ["seed=1,pushcube.seed=5", "seed=2,pushcube.seed=5"],
        ),
    ],
)
def test_a_list_is_a_sweep_unless_its_key_takes_one(assignments, names):
    assert [variant.label() for variant in variants("demo", *assignments)] == names


def test_every_built_in_pipeline_loads():
    loaded = {name: variants(name)[0] for name in settings.builtins("pipeline")}
    reference = loaded["super-droid"]
    gpus = reference.pipeline.cluster.nodes * reference.pipeline.cluster.gpus_per_node
    assert (gpus, reference.recipe.batch / gpus, reference.recipe.model) == (512, 32, "nvidia/Cosmos3-Super")


def test_init_writes_a_starter_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [CliRunner().invoke(app, ["init"]).exit_code for _ in range(2)] == [0, 0]
    text = (tmp_path / "pipeline.yaml").read_text()
    (tmp_path / "pipeline.yaml").write_text(mine := re.sub(r"# (?=[a-z]+: )", "", text))
    (tmp_path / "recipe.yaml").rename(tmp_path / "kept.yaml")
    assert "pipeline.yaml exists" in str(CliRunner().invoke(app, ["init"]).exception)
    assert ((tmp_path / "pipeline.yaml").read_text(), (tmp_path / "recipe.yaml").exists()) == (mine, False)

    (tmp_path / "kept.yaml").rename(tmp_path / "recipe.yaml")
    found = variants("pipeline.yaml")  # with every example in its comments switched on
    assert [one.recipe.optimizer.lr for one in found] == [2e-4, 5e-4]
    assert found[0].pipeline.train.recipe == str(tmp_path / "recipe.yaml")
    assert list(found[0].pipeline.data) == ["teleop", "earlier"]
