"""The package, installed outside the checkout. The whole demo runs from the wheel in test_real_stack.py."""

import json
import subprocess

import pytest

from embodia.platform.config import settings
from tests import installing, support

pytestmark = pytest.mark.slow


def run(program, *arguments, cwd):
    return subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, check=False
    )


def test_from_a_git_url_a_training_node_goes_without_the_simulator_until_it_is_added(droid, tmp_path):
    if not (support.ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    url = f"git+{support.ROOT.as_uri()}"
    embodia = installing.install(tmp_path / "env", f"embodia @ {url}")
    (package,) = (tmp_path / "env").glob("lib/*/site-packages/embodia")
    assert not (package.parent / "mani_skill").exists()
    for kind in ("pipeline", "recipe", "card", "suite"):
        assert all(
            (package / "builtin" / file.relative_to(support.ROOT)).exists()
            for file in settings.builtins(kind).values()
        )

    trained = run(
        embodia,
        "train",
        "tiny",
        "--data",
        droid,
        "--out",
        "run",
        "--steps",
        1,
        "--set",
        "compile=false",
        cwd=tmp_path,
    )
    assert trained.returncode == 0, trained.stderr
    for command in (
        "run demo",
        "record maniskill:PushCube-v1 raw",
        "eval run --suite maniskill-droid --out scores",
    ):
        refused = run(embodia, *command.split(), cwd=tmp_path)
        assert (refused.returncode, refused.stderr.count("\n")) == (2, 1), refused.stderr
        assert "extra `sim`" in refused.stderr

    installing.install(tmp_path / "env", f"embodia[sim] @ {url}")
    short = [word for key in support.SHORT_DEMO for word in ("--set", key)]
    demo = run(embodia, "run", "demo", *short, "--json", cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    assert [stage["name"] for stage in json.loads(demo.stdout)["stages"]] == [
        "record",
        "ingest",
        "train",
        "eval",
    ]
    assert (tmp_path / "runs/demo/eval/report.html").exists()
