"""This module finds a Vulkan driver that SAPIEN accepts.

Where there is none, `python -m embodia.simulators.vulkan` installs lavapipe, which renders on the CPU.
"""

import contextlib
import ctypes
import os
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from embodia.errors import InputError
from embodia.platform import plugins

_DRIVER_VARIABLE = "VK_ICD_FILENAMES"
# A probe runs in a process of its own, because a process chooses its driver once, and a bad one can crash it.
_START_PROBE = "import sapien; sapien.render.RenderSystem()"
_RENDER_PROBE = """
import sapien
scene = sapien.Scene()
camera = scene.add_camera("probe", 8, 8, 1.0, 0.1, 10.0)
scene.update_render()
camera.take_picture()
camera.get_picture("Color")
"""
_PROBE_SECONDS = 180
_CONDA_TOOLS = ("micromamba", "mamba", "conda")
_CONDA_ARGUMENTS = ("create", "-y", "-q", "--override-channels", "-c", "conda-forge", "mesa-lavapipe", "-p")
_DISTRIBUTION_COMMANDS = {
    "apt-get": "apt-get update && apt-get install -y mesa-vulkan-drivers libvulkan1",
    "dnf": "dnf install -y mesa-vulkan-drivers vulkan-loader",
    "zypper": "zypper --non-interactive install libvulkan_lvp libvulkan1",
    "pacman": "pacman -S --noconfirm vulkan-swrast vulkan-icd-loader",
}


def _prefixes() -> tuple[Path, Path]:
    """Return where lavapipe is installed for all of a user's environments, and this environment's link."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return user_cache / "embodia/lavapipe", Path(sys.prefix) / "lavapipe"


def _working_driver(probe: str) -> dict[str, str] | None:
    """Return the environment variables that select a driver with which the script `probe` runs.

    The system's own driver is tried first, and needs no variables. None means that no driver works.
    """
    for module in ("mani_skill", "sapien"):
        plugins.require_extra("sim", module, "ManiSkill")
    candidates: list[dict[str, str]] = [{}]
    for prefix in _prefixes():
        for manifest in prefix.glob("share/vulkan/icd.d/lvp_icd*.json"):
            candidates.append({_DRIVER_VARIABLE: str(manifest)})
    for variables in candidates:
        with contextlib.suppress(subprocess.SubprocessError):
            subprocess.run(
                [sys.executable, "-c", probe],
                env=os.environ | variables,
                capture_output=True,
                check=True,
                timeout=_PROBE_SECONDS,
            )
            return variables
    return None


@cache
def select() -> None:
    """Point this process at a working driver. Call this before SAPIEN is imported."""
    variables = _working_driver(_START_PROBE)
    if variables is None:
        raise InputError(
            "The simulator needs a Vulkan driver, and none here works. "
            f"To install one, run: {shlex.quote(sys.executable)} -m embodia.simulators.vulkan"
        )
    os.environ.update(variables)
    manifest = os.environ.get(_DRIVER_VARIABLE)  # a worker may have inherited it
    if manifest:
        # The system's FFmpeg and EGL load older copies of these libraries, which the driver cannot use.
        for name in ("libxcb-dri3.so.0", "libxcb-present.so.0"):
            for library in Path(manifest).parent.glob(f"../../../lib/{name}"):
                ctypes.CDLL(str(library), os.RTLD_GLOBAL)
    _check_opencv()


def _check_opencv() -> None:
    """Check that OpenCV loads.

    SAPIEN asks for OpenCV's desktop build, which overwrites LeRobot's headless one and needs libGL.
    """
    try:
        import cv2  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"ManiSkill needs OpenCV, which does not load ({error}). On a server, install its headless build "
            "over it: pip install --force-reinstall --no-deps opencv-python-headless"
        ) from error


def _install_commands(prefix: Path) -> list[list[str]]:
    """List the commands that can install lavapipe here. Conda's come first, because they need no root."""
    commands = [[tool, *_CONDA_ARGUMENTS, str(prefix)] for tool in _CONDA_TOOLS]
    as_root = [] if os.geteuid() == 0 else ["sudo"]
    for tool, line in _DISTRIBUTION_COMMANDS.items():
        if shutil.which(tool):
            commands.append([*as_root, "sh", "-c", line])
    return [command for command in commands if shutil.which(command[0])]


def install() -> None:
    """Try one way to install lavapipe after another, until a driver renders a picture."""
    prefix, link = _prefixes()
    commands = iter(_install_commands(prefix))
    while _working_driver(_RENDER_PROBE) is None:
        command = next(commands, None)
        if command is None:
            sys.exit(
                "No Vulkan driver here renders, and none could be installed. With micromamba, run: "
                + shlex.join(["micromamba", *_CONDA_ARGUMENTS, str(prefix)])
            )
        print(f"Installing a software Vulkan driver: {shlex.join(command)}", file=sys.stderr)
        subprocess.run(command, check=False)
    if prefix.exists() and not link.exists():
        with contextlib.suppress(OSError):  # the environment may be read-only
            link.symlink_to(prefix)


if __name__ == "__main__":
    try:
        install()
    except InputError as error:
        sys.exit(str(error))
