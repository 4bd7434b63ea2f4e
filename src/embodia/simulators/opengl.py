"""This module chooses how MuJoCo renders without a screen, which must be settled before it is imported."""

import ctypes.util
import os
import sys

from embodia.errors import InputError
from embodia.platform.storage.files import home

FIX = "On Debian or Ubuntu, run: apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri"


def select() -> None:
    """Have MuJoCo use EGL, on this process's GPU if it has one, or else OSMesa. MUJOCO_GL may ask for it."""
    if sys.platform != "linux":  # elsewhere, MuJoCo's default needs no screen
        return
    from embodia.platform import drivers

    has_osmesa = ctypes.util.find_library("OSMesa")
    prefers_osmesa = has_osmesa and os.environ.get("MUJOCO_GL") == "osmesa"
    if ctypes.util.find_library("EGL") and not prefers_osmesa:
        backend = "egl"
    elif has_osmesa:
        backend = "osmesa"
    else:
        raise InputError(f"MuJoCo renders with EGL or OSMesa, and neither is installed. {FIX}")
    os.environ["MUJOCO_GL"] = backend
    os.environ["PYOPENGL_PLATFORM"] = backend
    gpu = drivers.assigned_gpu()
    if gpu is not None:  # EGL lists every GPU of the machine, and MuJoCo would take the first
        os.environ.setdefault("MUJOCO_EGL_DEVICE_ID", str(gpu))
    for variable in ("MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH"):  # the second is NVIDIA's
        os.environ.setdefault(variable, str(home() / "cache"))
