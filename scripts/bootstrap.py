"""Builds .venv with uv and Python 3.12, fetching either where it is missing.

This runs on whichever Python 3 the machine has, so it keeps to old syntax and the standard library.
"""

import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
VENV = ROOT / ".venv"
UV_INSTALLER = "https://astral.sh/uv/install.sh"
OPENPI_CLIENT = "openpi-client==0.1.2"  # for the tests; it asks for NumPy 1, and works with 2


def succeeds(*command, **options):
    try:
        return subprocess.call([str(word) for word in command], cwd=str(ROOT), **options) == 0
    except OSError:
        return False


def works(*command):
    return succeeds(*command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def from_conda_forge(prefix, package):
    return any(
        succeeds(
            tool, "create", "-y", "-q", "-p", prefix, "--override-channels", "-c", "conda-forge", package
        )
        for tool in ("micromamba", "mamba", "conda")
    )


def uv_from_pip(prefix):
    pip = (sys.executable, "-m", "pip")
    if not works(*pip, "--version"):
        pip = (TOOLS / "pip/bin/pip",)
        works(sys.executable, "-m", "venv", TOOLS / "pip")
    # uv is one binary, so the Python version that its wheel asks for does not matter.
    flags = ("--only-binary", ":all:", "--ignore-requires-python", "--upgrade", "--target", prefix)
    return works(*pip, "install", "uv", *flags)


def uv_from_its_makers(prefix):
    script = TOOLS / "install-uv.sh"
    try:
        urllib.request.urlretrieve(UV_INSTALLER, str(script))
    except OSError:
        return False
    return succeeds("sh", script, env=dict(os.environ, UV_UNMANAGED_INSTALL=str(prefix / "bin")))


def find_uv():
    prefix = TOOLS / "uv"
    for uv in ("uv", prefix / "bin/uv"):
        if works(uv, "--version"):
            return uv
    print("Installing uv", flush=True)
    TOOLS.mkdir(exist_ok=True)
    for install in (uv_from_pip, lambda into: from_conda_forge(into, "uv"), uv_from_its_makers):
        shutil.rmtree(str(prefix), ignore_errors=True)
        if install(prefix) and works(prefix / "bin/uv", "--version"):
            return prefix / "bin/uv"
    sys.exit("Could not install uv. Run this, then make again: curl -LsSf " + UV_INSTALLER + " | sh")


def make_venv(uv, folder, version):
    """Whether `folder` is now an environment with that version of Python."""
    is_that_version = "import sys; assert sys.version.startswith('" + version + ".')"
    if works(folder / "bin/python", "-c", is_that_version):
        return True
    create = (uv, "venv", "--quiet", "--clear", folder, "--python")
    # uv sees only the pyenv versions that are switched on.
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    conda = TOOLS / ("python" + version)
    installed = [version, *sorted(pyenv.glob("versions/" + version + "*/bin/python")), conda / "bin/python"]
    if any(works(*create, python, "--no-python-downloads") for python in installed):
        return True
    print("Installing Python " + version, flush=True)
    if from_conda_forge(conda, "python=" + version) and succeeds(*create, conda / "bin/python"):
        return True
    return succeeds(*create, version)


def main():
    uv = find_uv()
    if not make_venv(uv, VENV, "3.12"):
        sys.exit("Could not install Python 3.12. Install it with your package manager, then run make again.")
    install = (uv, "pip", "install", "--python", VENV / "bin/python", "--compile-bytecode")
    project = ("--constraint", "constraints.txt", "--editable", ".[dev]")
    if not (succeeds(*install, *project) and succeeds(*install, "--no-deps", OPENPI_CLIENT)):
        sys.exit("Could not install the packages: uv gives the cause above. Mend it, then run make again.")


if __name__ == "__main__":
    main()
