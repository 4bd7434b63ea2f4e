"""Installs the project as a user would: into a new environment, outside the checkout."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from tests.support import ROOT


def uv(*arguments):
    program = shutil.which("uv", path=f"{os.environ['PATH']}:{ROOT / '.tools/uv/bin'}")
    if not program:
        pytest.skip("this needs uv, which `make setup` installs")
    # Not in the checkout, whose settings for uv no user has.
    command = [program, "--quiet", *map(str, arguments)]
    subprocess.run(command, check=True, cwd=tempfile.gettempdir(), env=as_a_user())


def as_a_user():
    """Return the environment variables without a PYTHONPATH, which could put the checkout's code first."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def wheel(folder, checkout=ROOT):
    """Built from the source distribution, as an index would."""
    uv("build", "--python", sys.executable, "--out-dir", folder, checkout)
    return next(folder.glob("*.whl"))


def install(environment, requirement):
    """With the newest versions that the package admits, and not those of constraints.txt."""
    if not environment.exists():
        uv("venv", "--python", sys.executable, environment)
    uv("pip", "install", "--python", environment / "bin/python", requirement)
    return environment / "bin/embodia"
