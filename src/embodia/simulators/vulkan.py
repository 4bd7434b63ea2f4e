"""Finds a Vulkan driver that SAPIEN accepts. Run as a module, it installs one where there is none."""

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
# In a process of its own, because a process settles on a driver once, and a bad one can crash it.
_PROBE = "import sapien; sapien.render.RenderSystem()"
_RENDER = """
import sapien
camera = (scene := sapien.Scene()).add_camera("probe", 8, 8, 1.0, 0.1, 10.0)
scene.update_render(); camera.take_picture(); camera.get_picture("Color")
"""
_CONDA_ARGUMENTS = ("create", "-y", "-q", "--override-channels", "-c", "conda-forge", "mesa-lavapipe", "-p")
_DISTRIBUTION_PACKAGES = {
    "apt-get": "apt-get update && apt-get install -y mesa-vulkan-drivers libvulkan1",
    "dnf": "dnf install -y mesa-vulkan-drivers vulkan-loader",
    "zypper": "zypper --non-interactive install libvulkan_lvp libvulkan1",
    "pacman": "pacman -S --noconfirm vulkan-swrast vulkan-icd-loader",
}


def _prefixes() -> tuple[Path, Path]:
    """Where lavapipe is installed for all of a user's environments, and this environment's link to it."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return user_cache / "embodia/lavapipe", Path(sys.prefix) / "lavapipe"


def _working_driver(probe: str) -> dict[str, str] | None:
    """The variables that select a driver which passes `probe`: none for the system's own."""
    for module in ("mani_skill", "sapien"):
        plugins.require_extra("sim", module, "ManiSkill")
    software = [file for prefix in _prefixes() for file in prefix.glob("share/vulkan/icd.d/lvp_icd*.json")]
    for variables in [{}, *({_DRIVER_VARIABLE: str(file)} for file in software)]:
        with contextlib.suppress(subprocess.SubprocessError):
            command = [sys.executable, "-c", probe]
            subprocess.run(command, env=os.environ | variables, capture_output=True, check=True, timeout=180)
            return variables
    return None


@cache
def select() -> None:
    """Points this process at a working driver. It must run before SAPIEN is imported."""
    variables = _working_driver(_PROBE)
    if variables is None:
        raise InputError(
            "The simulator needs a Vulkan driver, and none here works. "
            f"To install one, run: {shlex.quote(sys.executable)} -m embodia.simulators.vulkan"
        )
    os.environ.update(variables)
    if chosen := os.environ.get(_DRIVER_VARIABLE):  # a worker may have inherited it
        # If the system's FFmpeg is loaded, so is its older copy of this library, which the driver cannot use.
        for library in Path(chosen).parent.glob("../../../lib/libxcb-dri3.so.0"):
            ctypes.CDLL(str(library), os.RTLD_GLOBAL)
    _check_opencv()


def _check_opencv() -> None:
    """SAPIEN asks for OpenCV's desktop build, which overwrites LeRobot's headless one and needs libGL."""
    try:
        import cv2  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"ManiSkill needs OpenCV, which does not load ({error}). On a server, install its headless build "
            "over it: pip install --force-reinstall --no-deps opencv-python-headless"
        ) from error


def _installers(prefix: Path) -> list[list[str]]:
    conda = [[tool, *_CONDA_ARGUMENTS, str(prefix)] for tool in ("micromamba", "mamba", "conda")]
    as_root = [] if os.geteuid() == 0 else ["sudo"]
    system = [
        [*as_root, "sh", "-c", line] for tool, line in _DISTRIBUTION_PACKAGES.items() if shutil.which(tool)
    ]
    return [command for command in conda + system if shutil.which(command[0])]


def install() -> None:
    prefix, link = _prefixes()
    installers = iter(_installers(prefix))
    while _working_driver(_RENDER) is None:
        command = next(installers, None)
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
