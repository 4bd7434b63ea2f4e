import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from embodia.platform import code
from tests import support


def git(folder, *words):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *who, *words], cwd=folder, text=True).strip()


def committed(folder):
    git(folder, "init", "-q"), git(folder, "add", "."), git(folder, "commit", "-qm", "first")
    return git(folder, "rev-parse", "HEAD")


def test_a_checkout_gives_its_commit_and_says_if_it_was_modified(tmp_path):
    (tmp_path / "file").write_text("a")
    commit = committed(tmp_path)
    (tmp_path / "venv").mkdir()
    (tmp_path / "venv/untracked").write_text("a")
    assert (code.commit_of(tmp_path), code.commit_of(tmp_path / "venv")) == (commit, None)
    (tmp_path / "file").write_text("b")
    assert code.commit_of(tmp_path) == f"{commit}.modified"


@pytest.mark.parametrize("through_sdist", [False, True])
def test_a_wheel_knows_the_commit_that_it_was_built_from(tmp_path, through_sdist):
    """An install from a git URL builds a wheel in a clone."""
    pytest.importorskip("hatchling")
    source = tmp_path / "source"
    for name in ("src", "scripts", "configs", "datasets", "eval", "pipelines"):
        shutil.copytree(support.ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(support.ROOT / name, source)
    commit = committed(source)

    def build(target, folder):
        command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", tmp_path / target]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return next((tmp_path / target).iterdir())

    if through_sdist:
        shutil.unpack_archive(build("sdist", source), tmp_path / "unpacked", filter="data")
        source = next((tmp_path / "unpacked").iterdir())
    zipfile.ZipFile(build("wheel", source)).extractall(tmp_path / "site")
    ask = [sys.executable, "-c", "from embodia.platform.code import code_version; print(code_version())"]
    told = subprocess.check_output(ask, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, text=True)
    assert told.strip().partition("+")[2] == commit
