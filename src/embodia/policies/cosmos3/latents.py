"""Latents kept on disk, one file for each window.

An episode's latents cannot be sliced instead: the VAE encodes a window's first frame on its own.
"""

import contextlib
import hashlib
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from embodia.datasets.windows import Window
from embodia.platform.files import home, replacing

_SHARE_OF_FREE_DISK = 0.5


class LatentCache:
    def __init__(self, identity: Sequence[object]) -> None:
        """`identity` is all that decides a window's latents, apart from its data set."""
        self._identity = repr(tuple(identity))
        self._root = home() / "cache/latents"
        self._writer = ThreadPoolExecutor(1)  # the copy from the device must not hold up the step

    def has_room(self, size: int) -> bool:
        self._root.mkdir(parents=True, exist_ok=True)
        return size <= _SHARE_OF_FREE_DISK * shutil.disk_usage(self._root).free

    def path(self, window: Window) -> Path:
        key = hashlib.sha256(f"{self._identity} {window.dataset.fingerprint}".encode()).hexdigest()[:16]
        return self._root / f"{key}/{window.episode}/{window.frame}.safetensors"

    def get(self, path: Path) -> Tensor | None:
        try:
            return load(path.read_bytes())["latents"]
        except (OSError, SafetensorError):
            return None

    def put(self, path: Path, latents: Tensor) -> None:
        self._writer.submit(_write, path, latents)

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()


def _write(path: Path, latents: Tensor) -> None:
    with (
        contextlib.suppress(OSError),
        replacing(path) as scratch,
    ):  # on a full disk, encode it again next time
        scratch.write_bytes(save({"latents": latents.cpu().contiguous()}))
