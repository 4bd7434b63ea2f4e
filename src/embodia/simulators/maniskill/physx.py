"""This module downloads PhysX's GPU library, once for all workers.

SAPIEN would download it in each worker and unpack it in place, where another may load a half-written file.
"""

import platform
import shutil
import tempfile
import urllib.request
import zipfile
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock

from embodia.errors import InputError
from embodia.platform import progress

_RELEASES = "https://github.com/sapien-sim/physx-precompiled/releases/download"
_LIBRARY = "libPhysXGpu_64.so"
_TIMEOUT = 60  # seconds without any data


def fetch_gpu_library(version: str) -> None:
    """Download the library unless it is there. It appears whole, in the folder where SAPIEN looks for it."""
    folder = Path.home() / ".sapien/physx" / version
    if platform.system() != "Linux" or (folder / _LIBRARY).exists():
        return
    archive = "linux-aarch64-so.zip" if platform.machine() == "aarch64" else "linux-so.zip"
    url = f"{_RELEASES}/{version}/{archive}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "download.lock"):
            if not (folder / _LIBRARY).exists():
                progress.say(f"Downloading PhysX's GPU library to {folder}.")
                _download(url, folder)
    except (OSError, HTTPException, zipfile.BadZipFile) as error:
        raise InputError(
            f"Physics on a GPU needs PhysX's library, which could not be downloaded ({error}). Unzip {url} "
            f"into {folder} on each node, or set simulator.gpu_physics=false."
        ) from error


def _download(url: str, folder: Path) -> None:
    """Download a zip archive, unpack it aside, and move its files into `folder`."""
    unpacked = folder / "unpacking"
    with tempfile.TemporaryFile(dir=folder) as file:
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
            shutil.copyfileobj(response, file)
        with zipfile.ZipFile(file) as archive:
            archive.extractall(unpacked)
    # The library goes last, because it tells the other workers that all is there.
    for path in sorted(unpacked.iterdir(), key=lambda path: path.name == _LIBRARY):
        path.replace(folder / path.name)
    unpacked.rmdir()
