"""This module caches the VAE's latents on disk, in one file for each window.

An episode's latents cannot be sliced instead: the VAE encodes a window's first frame on its own.
"""

import contextlib
import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import BoundedSemaphore

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from embodia.datasets.dataset import Dataset
from embodia.datasets.picture_cache import Footprint
from embodia.datasets.video import decoding
from embodia.datasets.windows import Window, Windows
from embodia.platform.storage.files import home, replacing
from embodia.policies.base_model import digest
from embodia.policies.cosmos3.transforms.transform import Transform

_MOST_WAITING = 256  # windows in host memory, while the disk is slower than the VAE


class LatentCache:
    """This cache spares later epochs and later runs from decoding a window's video and encoding it.

    `encoder` identifies the VAE and its precision. `bytes_per_cell` is the size of all the channels at one
    place of one latent frame.
    """

    def __init__(self, encoder: Sequence[object], bytes_per_cell: int) -> None:
        self._encoder = tuple(encoder)
        self._bytes_per_cell = bytes_per_cell
        self._root = home() / "cache/latents"
        self._writer = ThreadPoolExecutor(1)
        self._queue_slots = BoundedSemaphore(_MOST_WAITING)

    def footprint(self, transform: Transform, windows: Windows) -> Footprint:
        """Return the disk space that a data set's latents take."""
        per_window = math.prod(transform.latent_shape) * self._bytes_per_cell
        return Footprint.of(self._folder(transform, windows.dataset), len(windows) * per_window, per_window)

    def _folder(self, transform: Transform, dataset: Dataset) -> Path:
        """Return the folder of a data set's latents, which is named by a hash of all that they depend on."""
        identity = (
            self._encoder,
            transform.config.cameras,
            transform.canvas,
            transform.chunk,
            dataset.fingerprint,
            decoding.REVISION,
        )
        return self._root / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def path(self, transform: Transform, window: Window) -> Path:
        """Return where a window's latents are kept. A replaced video leads to another place."""
        dataset = window.dataset
        stamps = [dataset.video_stamp(camera, window.episode) for camera in transform.config.cameras]
        episode = f"{window.episode}-{digest(stamps)}"
        return self._folder(transform, dataset) / episode / f"{window.frame}.safetensors"

    def get(self, path: Path) -> Tensor | None:
        """Return a window's latents on the host, or None if their file is missing or damaged."""
        try:
            return load(path.read_bytes())["latents"]
        except (OSError, SafetensorError):
            return None

    def put(self, path: Path, latents: Tensor) -> None:
        """Write a window's latents in the background. Nothing that waits is held on the device."""
        self._queue_slots.acquire()
        on_host = latents.to("cpu", non_blocking=True)
        copied = None
        if latents.device.type != "cpu":
            copied = torch.Event(latents.device)
            copied.record()
        written = self._writer.submit(_write, path, on_host, copied)
        written.add_done_callback(lambda _: self._queue_slots.release())

    def flush(self) -> None:
        """Wait until everything that was put has been written."""
        self._writer.submit(lambda: None).result()


def _write(path: Path, latents: Tensor, copied: torch.Event | None) -> None:
    """Write the latents, once the event `copied` says that they have reached the host."""
    if copied is not None:
        copied.synchronize()
    # On a full disk, the window is encoded again next time.
    with contextlib.suppress(OSError), replacing(path) as scratch:
        scratch.write_bytes(save({"latents": latents.contiguous()}))
