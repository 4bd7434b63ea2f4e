import ast
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

import embodia
from embodia.eval.suite import Suite
from embodia.platform.config import settings
from embodia.training.recipe import Recipe
from embodia.training.recipe_kind import is_for_reinforcement
from tests import support
from tests.parts import PARTS
from tests.support import ROOT


def test_the_folders_that_users_edit_hold_no_package():
    """It would shadow Python's `platform` or Hugging Face's `datasets`."""
    folders = ("datasets", "configs", "eval", "pipelines", "platform")
    assert [path for folder in folders for path in (ROOT / folder).glob("__init__.py")] == []


@pytest.mark.parametrize(("kind", "schema"), [("recipe", Recipe), ("suite", Suite)])
def test_every_built_in_file_loads(kind, schema):
    """A recipe for reinforcement learning loads only with a policy, as in test_plan_reinforcement.py."""
    names = [
        name for name in settings.builtins(kind) if kind == "suite" or not is_for_reinforcement(name, {})
    ]
    assert [settings.load(kind, name, schema) for name in names]


@pytest.mark.parametrize("command", [[], ["train"]])
def test_help_imports_nothing_heavy(command):
    found = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "embodia", *command, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in found.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "ray", "mlflow", "numpy"})


def test_make_runs_every_part_of_the_slow_tests():
    planned = subprocess.check_output(["make", "--dry-run", "test-all"], cwd=ROOT, text=True)
    assert re.findall(r"pytest --part=(\w+)", planned) == list(PARTS)


def test_the_version_is_the_installed_one():
    assert support.embodia("--version").stdout == f"embodia {version('embodia')}\n"
    assert embodia.__version__ == version("embodia")


def test_an_init_file_only_re_exports():
    for file in (ROOT / "src").rglob("__init__.py"):
        for node in ast.parse(file.read_text()).body[1:]:
            assert isinstance(node, ast.ImportFrom) or ast.unparse(node).startswith("__all__ = "), file


def test_only_one_module_names_a_makers_device():
    naming = [p for p in (ROOT / "src").rglob("*.py") if "cuda" in p.read_text()]
    assert naming == [ROOT / "src/embodia/platform/devices.py"]
