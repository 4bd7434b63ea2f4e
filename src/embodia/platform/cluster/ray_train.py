"""This module runs a function on every rank of a process group with Ray Train, and explains its failures."""

import math
import os
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any, cast

import psutil

from embodia.errors import InputError, Unfinished
from embodia.platform import cluster, devices
from embodia.platform.cluster import termination
from embodia.platform.cluster.connection import CLUSTER_MARK
from embodia.platform.storage.files import is_remote

# An error with one of these words comes from a dead process or link. "reempt" matches either case of its p.
_SIGNS_OF_A_LOSS = ("HealthCheck", "ActorDied", "reempt", "Dist", "Connection", "Timed out", "timed out")
_LONGEST_CAUSE = 300  # characters


class RanksFailed(RuntimeError):
    """The ranks failed. `lost` tells a dead process or link, which a new start may mend, from a bug."""

    def __init__(self, cause: str, lost: bool) -> None:
        super().__init__(cause)
        self.lost = lost


def start(
    function: Callable[[], None], ranks: int | tuple[int, int], claim: dict[str, float], storage: Path
) -> Future[None]:
    """Start `function` on each rank, and return at once.

    `ranks` is their number, or the fewest and the most. Each rank gets the resources in `claim`. Ray Train
    keeps its own files in `storage`, which every node must see.
    """
    os.environ.setdefault("RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S", "180")
    from ray import train
    from ray.train.torch import TorchTrainer

    trainer = TorchTrainer(
        function,
        torch_config=_torch_config(cluster.is_private()),
        scaling_config=train.ScalingConfig(
            num_workers=ranks,
            use_gpu="GPU" in claim,
            resources_per_worker=claim,
            elastic_resize_monitor_interval_s=math.inf,  # Ray would resize without saving first
        ),
        run_config=train.RunConfig(
            **_storage_options(storage), failure_config=train.FailureConfig(max_preemption_failures=0)
        ),
    )
    finished: Future[None] = Future()

    def fit() -> None:
        try:
            trainer.fit()
            finished.set_result(None)
        except BaseException as error:
            finished.set_exception(_explained(error, storage))

    # In the main thread, Ray Train would take over Ctrl-C and exit 0.
    Thread(target=fit, daemon=True).start()
    return finished


def _storage_options(storage: Path) -> dict[str, Any]:
    if not is_remote(storage):
        return {"storage_path": str(storage)}
    from pyarrow.fs import FSSpecHandler, PyFileSystem

    remote = cast(Any, storage)
    return {"storage_path": remote.path, "storage_filesystem": PyFileSystem(FSSpecHandler(remote.fs))}


def _explained(error: BaseException, storage: Path) -> BaseException:
    """Turn an error of Ray Train's into the message for the user behind it, or else into a RanksFailed."""
    failures = getattr(error, "worker_failures", {})
    for failure in failures.values():
        # A new start may mend the kinds of Unfinished that have a class of their own, such as OutOfMemory.
        if isinstance(failure, InputError) or type(failure) is Unfinished:
            return failure
    if "Unable to set up cluster storage" in str(error):
        return InputError(f"Not every node can see {storage.parent.parent}. Use a shared folder or a bucket.")
    causes = {rank: f"{type(failure).__name__}: {str(failure).strip()}" for rank, failure in failures.items()}
    # A dead rank makes the others' collectives fail, so it is the better explanation.
    rank = min(causes, key=lambda rank: "HealthCheck" not in causes[rank], default=None)
    cause = str(error) if rank is None else f"rank {rank}: {causes[rank]}"
    lost = any(sign in cause for sign in _SIGNS_OF_A_LOSS)
    failed = RanksFailed(cause.splitlines()[0][:_LONGEST_CAUSE], lost)
    failed.__cause__ = error
    return failed


def _torch_config(private: bool) -> Any:
    """Return Ray's set-up for torch, but with the accelerator's own back end and with our rendezvous."""
    from ray.train.torch import TorchConfig

    class Backend(TorchConfig().backend_cls):  # type: ignore[misc]
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            rendezvous = worker_group.execute_single(0, _choose_rendezvous, private)
            worker_group.execute(_join, rendezvous)

    class Config(TorchConfig):
        backend_cls = Backend

    return Config()


def _choose_rendezvous(private: bool) -> str:
    """Return the URL at which the ranks meet. This runs on the first rank."""
    if private:  # a file, because torch's TCP store listens on every interface
        return (Path(tempfile.mkdtemp(dir=os.environ[CLUSTER_MARK])) / "store").as_uri()
    address = cluster.own_address()
    host = f"[{address}]" if ":" in address else address
    with socket.create_server(("", 0)) as free:
        return f"tcp://{host}:{free.getsockname()[1]}"


def _join(rendezvous: str) -> None:
    """Make this Ray Train worker a rank of the process group, with the variables that torchrun would set."""
    import ray.train.torch

    context = ray.train.get_context()
    own_address = cluster.own_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own_address for entry in addresses):  # gloo would go by the host's name
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ["LOCAL_WORLD_SIZE"] = str(context.get_local_world_size())
    termination.listen()
    device_index = ray.train.torch.get_device().index
    os.environ["LOCAL_RANK"] = str(context.get_local_rank() if device_index is None else device_index)
    devices.join_ranks(
        init_method=rendezvous, rank=context.get_world_rank(), world_size=context.get_world_size()
    )
