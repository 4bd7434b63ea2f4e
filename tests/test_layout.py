import subprocess
import sys

import pytest

from embodia.eval.suite import Suite
from embodia.platform.config import settings
from embodia.training.recipe import Recipe
from tests.support import ROOT


def test_the_folders_that_users_edit_hold_no_package():
    """It would shadow Python's `platform` or Hugging Face's `datasets`."""
    folders = ("datasets", "configs", "eval", "pipelines", "platform")
    assert [path for folder in folders for path in (ROOT / folder).glob("__init__.py")] == []


@pytest.mark.parametrize(("kind", "schema"), [("recipe", Recipe), ("suite", Suite)])
def test_every_built_in_file_loads(kind, schema):
    assert [settings.load(kind, name, schema) for name in settings.builtins(kind)]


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


def test_only_one_module_names_a_makers_device():
    naming = [p for p in (ROOT / "src").rglob("*.py") if "cuda" in p.read_text()]
    assert naming == [ROOT / "src/embodia/platform/devices.py"]
