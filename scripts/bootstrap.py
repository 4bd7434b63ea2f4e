"""Builds .venv with uv and Python 3.12, fetching either where it is missing.

This runs on whichever Python 3 the machine has, so it keeps to old syntax and the standard library.
The variable TORCH chooses torch's release or build. Given requirements as arguments, the script installs
them into the Python that runs it instead, as the container image needs.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from collections import namedtuple
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
VENV = ROOT / ".venv"
UV_INSTALLER = "https://astral.sh/uv/install.sh"
OPENPI_CLIENT = "openpi-client==0.1.2"  # for the tests; it asks for NumPy 1, and works with 2

# `backend` is uv's name for one of PyTorch's own indexes, or None for the default build.
Torch = namedtuple("Torch", "release backend")
Gpus = namedtuple("Gpus", "driver capabilities")
Build = namedtuple("Build", "backend releases oldest_driver oldest_card newest_card")

RELEASES = ("2.15", "2.14", "2.13", "2.12", "2.11")  # the first is the one in constraints.txt
TESTED = Torch(RELEASES[0], None)
# These follow the support matrix in PyTorch's RELEASE.md. Cards are given by compute capability.
BUILDS = (
    Build(None, RELEASES, 580, 7.5, float("inf")),  # CUDA 13
    Build("cu126", RELEASES[1:], 525, 5.0, 9.0),
    Build("cu128", ("2.11",), 570, 7.5, 12.1),  # only Blackwell needs it
)
# Each build of torch brings its own versions of these packages.
WITH_TORCH = re.compile(r"(torch|torchvision|torchcodec|triton|cuda-.*|nvidia-(?!ml-py).*)$")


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


def query_gpus(field):
    command = ["nvidia-smi", "--query-gpu=" + field, "--format=csv,noheader"]
    try:
        answer = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return [float(number) for number in re.findall(rb"^\d+\.\d+", answer, re.M)]


def find_gpus():
    """The result is None without a working NVIDIA driver. An old driver does not tell the capabilities."""
    drivers = query_gpus("driver_version")
    return Gpus(int(drivers[0]), query_gpus("compute_cap")) if drivers else None


def runnable(gpus):
    """The builds for these GPUs come newest first. If none suits all cards, the newest card decides."""
    for cards in (gpus.capabilities, sorted(gpus.capabilities)[-1:]):
        found = [
            Torch(release, build.backend)
            for release in RELEASES
            for build in BUILDS
            if release in build.releases
            and gpus.driver >= build.oldest_driver
            and all(build.oldest_card <= card <= build.newest_card for card in cards)
        ]
        if found:
            return found
    return []


def describe(gpus):
    cards = ", ".join(map(str, sorted(set(gpus.capabilities)))) or "unknown"
    return f"NVIDIA's driver {gpus.driver} with compute capability {cards}"


def choose_torch(wish, gpus):
    """`wish` is "auto", a release such as 2.11, or a release and its build, such as 2.11+cu128."""
    release, _, backend = wish.partition("+")
    minor = re.sub(r"^(\d+\.\d+)\.\d+$", r"\1", release)
    if wish != "auto" and minor not in RELEASES:
        sys.exit(
            f"TORCH={wish} is not supported. Give a release from {RELEASES[-1]} to {RELEASES[0]}, "
            "one with its build, such as 2.14+cu126, or auto."
        )
    if backend:
        return Torch(release, backend)
    if gpus is None:
        return TESTED if wish == "auto" else Torch(release, None)
    found = runnable(gpus)
    if wish == "auto" and found:
        return found[0]
    if wish == "auto":  # all but the GPU's work can still be done
        print(
            f"warning: No build of torch runs on {describe(gpus)}. "
            "To use a GPU, install driver 580 or later, then run: make setup TORCH=auto",
            file=sys.stderr,
        )
        return TESTED
    for torch in found:
        if torch.release == minor:
            return Torch(release, torch.backend)
    fix = f"Give TORCH={found[0].release}" if found else "Install driver 580 or later"
    sys.exit(f"No build of torch {minor} runs on {describe(gpus)}. {fix}, or TORCH={minor}+cpu for no GPU.")


def constraints_for(torch):
    """The tested versions stay, but for torch's own packages and setuptools, which some releases cap."""
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line]
    kept = [
        pin for pin in pins if not (WITH_TORCH.match(pin.split("==")[0]) or pin.startswith("setuptools="))
    ]
    return "\n".join([*kept, f"torch=={torch.release}.*", ""])


def installed_in(folder):
    """Each package in that environment is mapped to its version."""
    names = (path.stem.split("-", 1) for path in folder.glob("lib/python*/site-packages/*-*.dist-info"))
    return {name.lower().replace("_", "-"): version for name, version in names}


def leftovers(installed, torch, asked):
    """These packages must go first: uv would keep another build, and CUDA 12 and 13 share file names."""
    backend = installed.get("torch", "").partition("+")[2] or None
    if "torch" not in installed or backend == torch.backend:
        return []
    if not asked and torch == TESTED and installed["torch"].startswith(TESTED.release + "."):
        return []  # it is the user's own build for another maker's accelerator, or for none
    return sorted(filter(WITH_TORCH.match, installed))


def install_with(uv, python, torch, requirements, stale=()):
    """The result tells whether `requirements` were installed, with that torch and without `stale`."""
    with tempfile.TemporaryDirectory() as scratch:
        constraints = "constraints.txt"
        if torch != TESTED:
            constraints = Path(scratch) / "constraints.txt"
            constraints.write_text(constraints_for(torch))
            print(f"Installing torch {torch.release} ({torch.backend or 'its default build'})", flush=True)
        command = [
            uv,
            "pip",
            "install",
            "--python",
            python,
            "--compile-bytecode",
            "--constraint",
            constraints,
        ]
        command += ["--torch-backend", torch.backend] if torch.backend else []
        # A build that does not exist must not cost the one that is there.
        if stale and not (
            succeeds(*command, *requirements, "--dry-run", "--reinstall", "--quiet")
            and succeeds(uv, "pip", "uninstall", "--python", python, *stale)
        ):
            return False
        return succeeds(*command, *requirements)


def main():
    # The choice is kept, or the next change to constraints.txt would undo it.
    kept = VENV / ".torch"
    wish = os.environ.get("TORCH") or (kept.read_text().strip() if kept.exists() else "auto")
    torch = choose_torch(wish, find_gpus())
    uv = find_uv()
    if sys.argv[1:]:
        sys.exit(0 if install_with(uv, sys.executable, torch, sys.argv[1:]) else 1)
    if not make_venv(uv, VENV, "3.12"):
        sys.exit("Could not install Python 3.12. Install it with your package manager, then run make again.")
    python = VENV / "bin/python"
    stale = leftovers(installed_in(VENV), torch, asked=bool(os.environ.get("TORCH")))
    if not (
        install_with(uv, python, torch, ("--editable", ".[dev]"), stale)
        and succeeds(
            uv, "pip", "install", "--python", python, "--compile-bytecode", "--no-deps", OPENPI_CLIENT
        )
    ):
        sys.exit("Could not install the packages: uv gives the cause above. Mend it, then run make again.")
    kept.write_text(wish + "\n")


if __name__ == "__main__":
    main()
