"""This module gives the ranks that torchrun started a process group, as often as a program needs one."""

import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from embodia.platform import devices, drivers, torch_compat

_SECONDS_BETWEEN_ANSWERS = 0.1
_UNUSED_TAG = 2**30

_group_is_ours = threading.Event()


def restarts() -> int:
    """Return how many times torchrun has started the ranks again after a failure."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def process_group() -> AbstractContextManager[None]:
    """Provide the default process group during the block. One that the program made is used, and kept."""
    drivers.refuse_unusable_gpu()
    return _borrowed_group() if dist.is_initialized() else _own_group()


def abandon_group() -> None:
    """Leave the group after a failure, so that ranks which wait for this one in a collective fail too.

    A group that the program made must stay alive, so there the others wait until the collective times out.
    """
    if not _group_is_ours.is_set():
        return
    if devices.kind().type == "cpu":
        for group in list(dist.distributed_c10d._world.pg_map):
            _close_connections(group)
    else:
        dist.distributed_c10d._abort_process_group()  # an orderly end would wait for the others


@contextmanager
def _borrowed_group() -> Iterator[None]:
    """Use the program's group, and give it back with the timeout that it had. Training changes that."""
    devices.select_rank_device()
    group = dist.distributed_c10d._get_default_group()
    timeout = group._get_backend(devices.kind()).options._timeout
    torch_compat.set_timeout(devices.START_TIMEOUT, None)
    try:
        yield
    finally:
        torch_compat.set_timeout(timeout, None)


@contextmanager
def _own_group() -> Iterator[None]:
    store, rank, ranks = _rendezvous()
    own_keys = dist.PrefixStore(_agree_on_prefix(store, rank, ranks), store)
    excepthook = sys.excepthook  # with each group, torch wraps it to put the rank before every line
    devices.join_ranks(store=own_keys, rank=rank, world_size=ranks)
    _group_is_ours.set()
    try:
        yield
    finally:
        _group_is_ours.clear()
        if dist.is_initialized():  # unless it was abandoned
            dist.destroy_process_group()
    sys.excepthook = excepthook  # after an error, the prefix is still of use


def _close_connections(group: dist.ProcessGroup) -> None:
    """Make gloo close a group's connections. Ending the group does not, while torch's caches refer to it.

    gloo closes them all when a wait times out, so this waits for a message that nobody sends.
    """
    for peer in range(group.size()):
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


@cache
def _rendezvous() -> tuple[dist.Store, int, int]:
    """Return torchrun's store, this rank and the number of ranks.

    They are kept, because the first rank may host the store, and another may ask before it has a new one.
    """
    return next(dist.rendezvous("env://", timeout=devices.START_TIMEOUT))


def _agree_on_prefix(store: dist.Store, rank: int, ranks: int) -> str:
    """Return a prefix for the store's keys that all ranks share, and that no earlier group has used.

    The store keeps the addresses of earlier groups and of ranks that died. The number of restarts is no
    such prefix, because nodes count them differently.
    """
    own = uuid.uuid4().hex
    if rank != 0:
        store.set(f"asking {rank}", own)
        prefix = store.get(own).decode()
        store.add(prefix, 1)
        return prefix
    while store.add(own, 0) < ranks - 1:
        for other in range(1, ranks):  # a request may be an old one, until the rank asks again
            store.set(store.get(f"asking {other}").decode(), own)
        time.sleep(_SECONDS_BETWEEN_ANSWERS)
    return own
