"""This module lets all ranks stop together when one of them cannot read a sample, so that they can save."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from embodia.errors import InputError
from embodia.platform import devices
from embodia.platform.cluster.ranks import from_all_ranks


class UnreadableSample(InputError):
    """Some rank met bad data, such as a damaged video. Every rank raises this at the same place."""


@contextmanager
def agreeing() -> Iterator[None]:
    """Raise `UnreadableSample` on every rank if the block raises `InputError` on any. Every rank calls it.

    The block must hold no collective.
    """
    cause = None
    try:
        yield
    except InputError as error:
        cause = str(error)
    if dist.get_world_size() > 1:
        cause = _first_cause(cause)
    if cause is not None:
        raise UnreadableSample(cause)


def _first_cause(own: str | None) -> str | None:
    """Return the cause of the first rank that has one. If none has, that takes one small collective."""
    count = torch.tensor(int(own is not None), dtype=torch.int32, device=devices.current())
    dist.all_reduce(count)
    if not count.item():
        return None
    return next(cause for cause in from_all_ranks(own) if cause is not None)
