"""This module finds LIBERO's files, downloads its assets, and imports it without side effects."""

import io
import os
import sys
import warnings
from contextlib import redirect_stdout
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from embodia.errors import Absent, InputError
from embodia.platform.storage.files import home
from embodia.simulators import opengl

ASSETS_VARIABLE = "EMBODIA_LIBERO_ASSETS"

_ASSETS_ON_THE_HUB = "lerobot/libero-assets"  # the data set that LIBERO's package itself would download
_ASSET_FOLDERS = (
    "articulated_objects",
    "scenes",
    "stable_hope_objects",
    "stable_scanned_objects",
    "textures",
    "turbosquid_objects",
)
_DOWNLOAD_COMMAND = f"{sys.executable} -m {__package__}"


def package_folder() -> Path:
    """Return the folder of the package `libero.libero`, which holds the tasks, without importing it."""
    spec = find_spec("libero")
    if spec is None or spec.origin is None:  # a user's own folder of that name has no origin
        raise Absent(
            "LIBERO needs Embodia's extra `libero`, which is not installed. In Embodia's folder, run "
            f"`make libero`, or: pip install '.[libero]' && {_DOWNLOAD_COMMAND}"
        )
    return Path(spec.origin).with_name("libero")


def _cache() -> Path:
    return home() / "cache/libero"


def _assets_folder() -> Path:
    """Return where the assets belong: in the user's folder, in a checkout of LIBERO, or in our cache."""
    chosen = os.environ.get(ASSETS_VARIABLE)
    if chosen:
        return Path(chosen).expanduser().resolve()
    in_package = package_folder() / "assets"
    return in_package if in_package.is_dir() else _cache() / "assets"


def assets() -> Path:
    """Return the folder of LIBERO's meshes and textures, or say how to get them."""
    folder = _assets_folder()
    missing = [name for name in _ASSET_FOLDERS if not (folder / name).is_dir()]
    if not missing:
        return folder
    if os.environ.get(ASSETS_VARIABLE):
        raise InputError(
            f"{folder} does not hold LIBERO's assets: it has no folder {missing[0]}. Set {ASSETS_VARIABLE} "
            f"to libero/libero/assets in a checkout of LIBERO, or unset it and run: {_DOWNLOAD_COMMAND}"
        )
    if folder.exists():
        raise InputError(f"{folder} has no folder {missing[0]}. Delete it, and run: {_DOWNLOAD_COMMAND}")
    raise Absent(f"LIBERO's assets are not in {folder}. To download them, run: {_DOWNLOAD_COMMAND}")


def fetch_assets() -> Path:
    """Download the assets unless they are here, and return their folder. An interrupted download goes on."""
    folder = _assets_folder()
    if folder.exists() or os.environ.get(ASSETS_VARIABLE):
        return assets()
    from huggingface_hub import snapshot_download

    partial = folder.with_suffix(".partial")
    try:
        snapshot_download(_ASSETS_ON_THE_HUB, repo_type="dataset", local_dir=partial)
    except Exception as error:  # the hub's errors share no base with its HTTP client's
        raise InputError(
            f"{_ASSETS_ON_THE_HUB} could not be fetched from the hub ({type(error).__name__}). Repeat the "
            f"command, or set {ASSETS_VARIABLE} to libero/libero/assets in a checkout of LIBERO."
        ) from error
    partial.rename(folder)
    return assets()


@cache
def load() -> ModuleType:
    """Import and return `libero.libero.envs`. Call this before any other import of it, robosuite or MuJoCo.

    Left alone, they would ask a question, download the assets, and write into the user's home and /tmp.
    """
    folder = assets()
    opengl.select()
    os.environ["LIBERO_CONFIG_PATH"] = str(_cache() / "config")
    os.environ.setdefault("NUMBA_CACHE_DIR", str(_cache() / "numba"))
    os.environ.setdefault("MPLCONFIGDIR", str(_cache() / "matplotlib"))
    # Without this module of private settings, robosuite complains, and logs that in /tmp/robosuite.log.
    sys.modules.setdefault("robosuite.macros_private", ModuleType("robosuite.macros_private"))
    # LIBERO asks its question only if it prints to a terminal.
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        import libero.libero

        libero.libero._assets_path_cache = str(folder)
        from libero.libero import envs
    import mujoco

    # By default, MuJoCo adds its warnings to a file in the working directory.
    mujoco.set_mju_user_warning(lambda text: print(f"warning: MuJoCo: {text}", file=sys.stderr))
    return envs
