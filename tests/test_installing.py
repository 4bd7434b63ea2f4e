"""The package, installed outside the checkout. The whole demo runs from the wheel in test_real_stack.py."""

import json
import subprocess
import zipfile

import pytest

from embodia.platform.config import settings
from tests import installing, support

pytestmark = pytest.mark.slow


def run(program, line, *more, cwd):
    command = [program, *line.split(), *map(str, more)]
    environment = installing.as_a_user()
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment, check=False)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A clone has only what is committed."""
    if not (support.ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", support.ROOT, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def environment(clone, tmp_path_factory):
    """An environment with Embodia from a git URL, without any extra."""
    folder = tmp_path_factory.mktemp("installed") / "env"
    installing.install(folder, f"embodia @ git+{clone.as_uri()}")
    return folder


def test_a_git_url_gives_the_same_files_as_a_wheel_with_all_built_in_ones(clone, environment, tmp_path):
    """So the score that the whole demo reaches from a wheel holds for a git URL too."""
    (site,) = environment.glob("lib/*/site-packages")
    files = [file for file in site.glob("embodia/**/*") if file.is_file() and file.suffix != ".pyc"]
    installed = {file.relative_to(site).as_posix(): file.read_bytes() for file in files}
    with zipfile.ZipFile(installing.wheel(tmp_path, clone)) as wheel:
        in_wheel = {name: wheel.read(name) for name in wheel.namelist() if name.startswith("embodia/")}
    assert installed.keys() == in_wheel.keys()
    assert [name for name in installed if installed[name] != in_wheel[name]] == []

    # Pages and scripts lie beside the modules, and a wheel that lacked one would fail only in use.
    sources = [file.relative_to(clone / "src") for file in clone.glob("src/**/*") if file.is_file()]
    kinds = ("pipeline", "recipe", "card", "suite")
    built_in = [file.relative_to(support.ROOT) for kind in kinds for file in settings.builtins(kind).values()]
    assert {*map(str, sources), *(f"embodia/builtin/{file}" for file in built_in)} <= installed.keys()


def test_a_training_node_goes_without_the_simulator_until_it_is_added(clone, environment, droid, tmp_path):
    embodia = environment / "bin/embodia"
    assert not [*environment.glob("lib/*/site-packages/mani_skill")]
    trained = run(embodia, "train tiny --out run --steps 1 --set compile=false --data", droid, cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    for line in (
        "run demo",
        "record maniskill:PushCube-v1 raw",
        "eval run --suite maniskill-droid --out scores",
    ):
        refused = run(embodia, line, cwd=tmp_path)
        assert (refused.returncode, refused.stderr.count("\n")) == (2, 1), refused.stderr
        assert "extra `sim`" in refused.stderr

    installing.install(environment, f"embodia[sim] @ git+{clone.as_uri()}")
    short = [word for key in support.SHORT_DEMO for word in ("--set", key)]
    demo = run(embodia, "run demo --json", *short, cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    stages = [stage["name"] for stage in json.loads(demo.stdout)["stages"]]
    assert stages == ["record", "ingest", "train", "eval"]
    assert (tmp_path / "runs/demo/eval/report.html").exists()
