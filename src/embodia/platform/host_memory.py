"""This module makes glibc keep freed memory while a CPU trains, as torch's own allocator does on a GPU.

By default each large tensor gets fresh pages from the kernel, and zeroing them can take a sixth of a step.
"""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's names for its settings
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc reaches these by itself in a program that frees large arrays, but stops adapting once any is set.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}


def keep_freed() -> None:
    """From now on, reuse freed memory. The process then stays as large as it was at its peak."""
    _configure(_KEEPING)


def give_back() -> None:
    """Return freed memory to the system, now and from now on."""
    _configure(_USUAL)


def _configure(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for setting, value in settings.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
