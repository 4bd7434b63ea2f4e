"""This package runs work in other processes: on a Ray cluster, or forked on this machine."""

from embodia.platform.cluster.connection import (
    as_guest,
    connect,
    count,
    disconnect,
    is_private,
    log_folder,
    own_address,
    share,
    under_torchrun,
)

__all__ = [
    "as_guest",
    "connect",
    "count",
    "disconnect",
    "is_private",
    "log_folder",
    "own_address",
    "share",
    "under_torchrun",
]
