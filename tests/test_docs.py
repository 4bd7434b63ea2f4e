"""The docs' commands, examples and links."""

import re
import shlex
import shutil
import signal
import subprocess

import pytest
import typer

import embodia
from embodia import cli
from embodia.platform import cluster
from tests import support
from tests.datasets import helpers
from tests.released.surface import PLUG_IN_TYPES

PAGES = {
    path.parent.name if path.stem == "index" else path.stem: path
    for path in [support.ROOT / "README.md", *sorted(support.ROOT.glob("docs/**/*.md"))]
}
SHRUNKEN = [page for page in PAGES if page != "tutorial"]  # tests/test_tutorial.py runs that at full size
COMMANDS = typer.main.get_command(cli.app).commands
ELSEWHERE = {  # what a command needs that is not here
    r"s3://|gs://|hf://|ws://|localhost:8000": "the user's own server or the hub",
    r"robotwin|runs/twin": "RoboTwin, whose stand-in has its own tests",
    r"metaworld|pusht|/window": "the extra gym; tests/simulators/gym/test_known.py runs such commands",
    r"isaac": "Isaac Lab; tests/simulators/isaac_lab runs these",
    r"/libero\b|^run libero": "LIBERO; tests/simulators/libero runs such commands",
    r"^train planner|^export runs/planner": "a model from the hub; tests/training/test_planner.py runs both",
    r"nvidia/|lerobot/": "published weights",
    r"data/clicked": "a user's clicks; tests/stages/test_augment_real_arm.py runs such a command",
    r"my-robot.yaml": "the user's own policy, card and suite",
    r"runs/my-": "a policy for the user's own robot",
    r"drives/monday": "an operator who takes over",
    r"\bpick\b": "a quarter of an hour; tests/cli/test_pick.py runs the pipeline",
    r"^doctor$": "a minute; tests/tools/test_doctor.py runs it",
    r"reach": "the example plug-ins; tests/examples/test_examples.py runs these",
}
_ONE_CHUNK = [
    "policy.robot={canvas: [64, 64]}",
    "policy.chunk=4",
    "policy.execute=4",
    "policy.sampling_steps=1",
]
_SHORT = ["batch=2", "steps=1", "compile=false", "precision=float32", "held_out_windows=2"]
_TINY = [*_SHORT, *_ONE_CHUNK, "model=tiny", "data.windows_per_span=1", "policy.pad_windows=true"]


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)
    return [text for language, text in found if language in languages]


def commands(page):
    """The words after `embodia`."""
    lines = "".join(blocks(page, "", "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("embodia ")]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", PAGES[page].read_text(), flags=re.S | re.M)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_every_command_parses(page):
    for name, *words in commands(page):
        assert COMMANDS[name].make_context(name, words).args == []


def test_the_page_on_plug_ins_lists_the_types_that_are_held():
    rows = re.findall(r"^\| `(embodia[\w.]+)` \| (`[A-Z].*) \|$", PAGES["plugins"].read_text(), re.M)
    assert {module: " ".join(re.findall(r"`(\w+)`", names)) for module, names in rows} == PLUG_IN_TYPES


def sets(assignments, section=""):
    return [word for assignment in assignments for word in ("--set", section + assignment)]


def shrunk(name, words):
    """The command as it is written, with flags after it that make it small."""
    cosmos3 = name in ("train", "plan") and words[0] not in ("act", "diffusion", "rdt-tiny")
    more = {
        "record": ["--episodes", "2"],
        "train": [*sets(_TINY if cosmos3 else _SHORT), "--steps", "1"],
        "eval": [
            "--episodes",
            "1",
            *sets(["videos=0", "simulator.block=1", "tasks=[maniskill:PushCube-v1]"]),
        ],
        "reinforce": sets(["steps=1", "batch=2", "rollout.episodes=2", "rollout.eval_episodes=1"]),
        "run": sets(_TINY, "train.set."),
    }
    if name == "eval" and "--suite" not in words:
        return [name, *words]
    return [name, *words, *more.get(name, ())]


def call(words):
    assert not cli.app(words, standalone_mode=False), words


def serve_until_ready(words):
    """For a command that goes on until it is stopped."""
    port = ["--port", "0"] * (words[0] != "record")
    with subprocess.Popen([support.EMBODIA, *words, *port], stderr=subprocess.PIPE, text=True) as process:
        said = []
        for line in process.stderr:
            said.append(line)
            if "://127.0.0.1:" in line:
                process.send_signal(signal.SIGTERM)
                break
        process.communicate(timeout=120)
    assert "://127.0.0.1:" in said[-1], said


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """What the pages take for granted, by their names for it. All commands share one Ray cluster."""
    root = tmp_path_factory.mktemp("given")
    raw, data, run, scores = (str(root / name) for name in ("raw", "data", "run", "scores"))
    modes = ["policy.modes={policy: 1, inverse_dynamics: 1}", "policy.robot.state_row=false"]
    with cluster.as_guest():
        call(["record", "maniskill:PushCube-v1", raw, "--episodes", "4"])
        call(["ingest", raw, data])
        call(["edit", data, "--episodes", "3", "--hold-out"])
        call(
            [
                *shrunk("train", ["tiny", "--data", data, "--out", run]),
                *sets([*modes, "save_untrained=false"]),
            ]
        )
        call(shrunk("eval", [run, "--suite", "pushcube", "--out", scores]))
        (root / "videos").mkdir()
        shutil.copy(helpers.video_of(root / "data", "base_camera"), root / "videos/fold.mp4")
        demo = {"runs/demo/ingest": data, "runs/demo/train": run, "runs/demo/eval": scores}
        yield {
            "README": {"recordings": raw},
            "augment": {"data/mine": data},
            "choosing": {"data/mine": data, "runs/mine": run},
            "curating": {"recordings": raw},
            "data": {"recordings": raw},
            "driving": demo,
            "evaluation": demo,
            "export": demo,
            "fast-sampling": demo,
            "imagine": {"data/mine": data, "runs/labeller": run, "videos": root / "videos"},
            "ingest-again": {"recordings": raw},
            "inspect": {"recordings": raw, "data/fold": data},
            "lerobot": {"so101_pick": data},
            "lineage": demo,
            "pipelines": {"recordings": raw},
            "policies": demo,
            "rdt": demo,
            "recording": {"mine": raw},
            "reference": {"recordings": raw, "runs/mine": run},
            "reinforcement": demo,
            "serving": demo,
            "subtasks": {"data/mine": data},
            "training": {"data/mine": data, "runs/demo/ingest": data},
            "trials": {"runs/a": run, "runs/b": run},
            "video": {"recordings": raw},
        }


def runs_here(words):
    return not any(re.search(pattern, " ".join(words)) for pattern in ELSEWHERE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in SHRUNKEN if any(map(runs_here, commands(page)))])
def test_the_commands_run(page, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in given.get(page, {}).items():
        shutil.copytree(source, name)
    for name, *words in filter(runs_here, commands(page)):
        if name in ("serve", "ui", "view"):
            serve_until_ready([name, *words])
        elif "--keyboard" in words:  # nobody presses a key, so the page's recordings are given
            serve_until_ready([name, *("by hand" if word == words[1] else word for word in words)])
        else:
            call(shrunk(name, words))


@pytest.mark.slow
def test_the_python_example_runs(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(given["reference"]["recordings"], "recordings")
    train, small = embodia.train, cli.shared.overrides(_TINY)
    monkeypatch.setattr(
        embodia, "train", lambda *words, overrides: train(*words, overrides=overrides | small)
    )
    exec("".join(blocks("reference", "python")), {})
    assert (tmp_path / "exported/mine/transformer/config.json").exists()


@pytest.mark.slow
def test_the_script_for_the_action_error_runs(given, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, source in given["choosing"].items():
        shutil.copytree(source, name)
    exec("".join(blocks("choosing", "python")), {})
    assert float(capsys.readouterr().out) > 0
