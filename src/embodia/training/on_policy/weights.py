"""This module carries the trained tensors from the ranks to the rollout workers, through memory.

The tensors are gathered one at a time and stored in buckets, so no process needs room for a second model.
Each node fetches a bucket once, and all its workers read the same pages.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embodia.platform.cluster.objects import Reference

_BYTES_PER_BUCKET = 256 * 2**20


class _Packed(NamedTuple):
    """A packed tensor is an array of bytes, which Ray shares without a copy. NumPy has no bfloat16."""

    data: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]


type _Bucket = dict[str, _Packed]


@dataclass(frozen=True)
class Weights:
    """These are one version of the trained tensors. They hold only references, and so are small to send."""

    version: str
    buckets: Mapping[str, Reference[_Bucket]]  # by the name of each tensor

    def tensors(self) -> Mapping[str, Tensor]:
        """Return the tensors by name, on the CPU. Each is fetched on first use, and is read-only."""
        return _LazyTensors(self.buckets)


def publish(
    version: str, tensors: Iterable[tuple[str, Tensor]], store: Callable[[Any], Reference[Any]]
) -> Weights:
    """Copy whole tensors to the host, and give them to `store` in buckets."""
    buckets: dict[str, Reference[_Bucket]] = {}
    for bucket in _in_buckets(tensors):
        buckets |= dict.fromkeys(bucket, store(bucket))
    return Weights(version, buckets)


def _in_buckets(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[_Bucket]:
    bucket: _Bucket = {}
    size = 0
    for name, tensor in tensors:
        if size >= _BYTES_PER_BUCKET:
            yield bucket
            bucket = {}
            size = 0
        data = tensor.to("cpu", copy=True).reshape(-1).view(torch.uint8).numpy()
        bucket[name] = _Packed(data, tensor.dtype, tuple(tensor.shape))
        size += data.nbytes
    yield bucket


class _LazyTensors(Mapping[str, Tensor]):
    """This mapping fetches each bucket when the first of its tensors is read."""

    def __init__(self, buckets: Mapping[str, Reference[_Bucket]]) -> None:
        self._buckets = buckets
        self._fetched: _Bucket = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._fetched:
            self._fetched |= self._buckets[name].get()
        packed = self._fetched[name]
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
            return torch.from_numpy(packed.data).view(packed.dtype).view(packed.shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._buckets)

    def __len__(self) -> int:
        return len(self._buckets)
