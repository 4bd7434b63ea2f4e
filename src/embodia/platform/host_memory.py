"""This module makes glibc keep freed memory while a CPU trains, as torch's own allocator does on a GPU.

By default each large tensor gets fresh pages from the kernel, and zeroing them can take a sixth of a step.
"""

import ctypes
import platform

# These are mallopt's numbers for its settings, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4

# Under these settings, every block comes from the heap, and the heap never shrinks.
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc reaches these by itself in a program that frees large arrays, but stops adapting once any is set.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}


def keep_freed() -> None:
    """Reuse freed memory from now on. The process then stays as large as it was at its peak."""
    _configure(_KEEPING)


def give_back() -> None:
    """Return freed memory to the system, now and from now on."""
    _configure(_USUAL)


def _configure(settings: dict[int, int]) -> None:
    """Apply mallopt's settings and release the memory that is free now. Only glibc has these calls."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for setting, value in settings.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
