"""This module chooses how MuJoCo renders without a screen, which must be settled before it is imported."""

import ctypes.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from embodia.errors import InputError
from embodia.platform.storage.files import home

_FIX = "On Debian or Ubuntu, run: apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri"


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
        raise InputError(f"MuJoCo renders with EGL or OSMesa, and neither is installed. {_FIX}")
    os.environ["MUJOCO_GL"] = backend
    os.environ["PYOPENGL_PLATFORM"] = backend
    gpu = drivers.assigned_gpu()
    if gpu is not None:  # EGL lists every GPU of the machine, and MuJoCo would take the first
        os.environ.setdefault("MUJOCO_EGL_DEVICE_ID", str(gpu))
    with suppress(ImportError):
        # Loading a policy imports Triton, whose own LLVM crashes the process if Mesa's was loaded before it.
        import triton  # noqa: F401
    cache = home() / "cache"
    cache.mkdir(parents=True, exist_ok=True)
    for variable in ("MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH"):  # the second is NVIDIA's
        os.environ.setdefault(variable, str(cache))


@contextmanager
def explaining_failure() -> Iterator[None]:
    """Turn MuJoCo's failure to create a context in the block into a message with the fix."""
    try:
        yield
    except (ImportError, RuntimeError) as error:  # it raises the first if EGL finds no device
        raise InputError(
            f"MuJoCo cannot render here: {str(error).rstrip('.')}. In a container with a GPU, set "
            f"NVIDIA_DRIVER_CAPABILITIES=all. {_FIX}"
        ) from error


def driver() -> str:
    """Name the device and the driver of the current context, or return "unknown" if there is none."""
    from OpenGL import GL

    names = [GL.glGetString(name) for name in (GL.GL_RENDERER, GL.GL_VERSION)]
    return b", ".join(names).decode() if all(names) else "unknown"
