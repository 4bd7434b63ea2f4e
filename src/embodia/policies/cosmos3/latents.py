"""Latents kept on disk, one file for each window.

An episode's latents cannot be sliced instead: the VAE encodes a window's first frame on its own.
"""

import contextlib
import hashlib
import math
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from embodia.datasets.dataset import Dataset
from embodia.datasets.windows import Window, Windows
from embodia.platform.files import home, replacing
from embodia.policies.cosmos3.convention import Adapter

_SHARE_OF_FREE_DISK = 0.5


class LatentCache:
    def __init__(self, encoder: Sequence[object], bytes_per_cell: int) -> None:
        """`encoder` is the identity of the VAE and its precision."""
        self._encoder, self._bytes_per_cell = tuple(encoder), bytes_per_cell
        self._root = home() / "cache/latents"
        self._writer = ThreadPoolExecutor(1)  # the copy from the device must not hold up the step

    def has_room(self, data: Sequence[tuple[Adapter, Windows]]) -> bool:
        """A data set that is cached already, even in part, had room when it began."""
        new = [(a, windows) for a, windows in data if not self._folder(a, windows.dataset).exists()]
        size = sum(len(windows) * math.prod(a.latent_shape) * self._bytes_per_cell for a, windows in new)
        self._root.mkdir(parents=True, exist_ok=True)
        return size <= _SHARE_OF_FREE_DISK * shutil.disk_usage(self._root).free

    def _folder(self, adapter: Adapter, dataset: Dataset) -> Path:
        identity = (
            self._encoder,
            adapter.convention.cameras,
            adapter.canvas,
            adapter.chunk,
            dataset.fingerprint,
        )
        return self._root / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def path(self, adapter: Adapter, window: Window) -> Path:
        return self._folder(adapter, window.dataset) / f"{window.episode}/{window.frame}.safetensors"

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
