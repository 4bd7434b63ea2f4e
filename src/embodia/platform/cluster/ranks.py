"""One function on every rank, in a process group: started by Ray Train, or by torchrun before us."""

import contextlib
import os
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any, cast

import psutil
import torch
import torch.distributed as dist

from embodia.errors import InputError
from embodia.platform import cluster, devices, drivers, progress
from embodia.platform.cluster import termination
from embodia.platform.storage.files import is_remote

_ACCELERATORS = ("GPU", "NPU", "HPU")  # as Ray calls them; the first covers NVIDIA's, AMD's and Intel's
_SECONDS_FOR_A_SILENT_NODE = 120


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def torchrun_restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def join_torchrun() -> None:
    drivers.refuse_unusable_gpu()
    store, rank, ranks = next(dist.rendezvous("env://", timeout=devices.START_TIMEOUT))
    store = dist.PrefixStore(_name_of_this_start(store, rank, ranks), store)
    devices.join_ranks(store=store, rank=rank, world_size=ranks)


def is_one_local_rank(workers: int | None) -> bool:
    """Tell whether a job has one rank, on this machine, which this process can be without Ray."""
    if not cluster.is_private() or (dist.is_initialized() and dist.get_world_size() > 1):
        return False
    gpus = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
    return (min(workers or gpus, gpus) or workers or 1) == 1


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Make this process the only rank of a process group, unless it is one already."""
    if dist.is_initialized():
        yield
        return
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.setdefault("NCCL_DEBUG_FILE", "/dev/stderr")  # its default, stdout, is for our JSON
    excepthook = sys.excepthook  # torch installs one that puts the rank before every line
    devices.join_ranks(store=dist.HashStore(), rank=0, world_size=1)
    sys.excepthook = excepthook
    try:
        yield
    finally:
        dist.destroy_process_group()


def _name_of_this_start(store: dist.Store, rank: int, ranks: int) -> str:
    """torchrun's store keeps the addresses of ranks that died, and its nodes count restarts differently."""
    own = uuid.uuid4().hex
    if rank:
        store.set(f"asking {rank}", own)
        store.add(name := store.get(own).decode(), 1)
        return name
    while store.add(own, 0) < ranks - 1:
        for other in range(1, ranks):  # some may be the dead, until their successors ask
            store.set(store.get(f"asking {other}").decode(), own)
        time.sleep(0.1)
    return own


@dataclass(frozen=True)
class Ranks:
    count: int
    per_node: int | None = None
    accelerator: str | None = None  # settled once, or losing the last GPU node would move the job to CPUs

    def _claim(self) -> dict[str, float]:
        """Ray gives a rank as many threads as it claims cores, and a node's cores limit its ranks."""
        nodes = [node["Resources"] for node in _nodes() if node["Resources"].get("CPU")]
        per_node = None if cluster.is_private() else self.per_node
        if kind := self.accelerator:
            cores = [node["CPU"] // (per_node or node[kind]) for node in nodes if node.get(kind)]
            return {"CPU": min(cores, default=1), kind: 1}
        if not (cluster.is_private() or per_node):
            return {"CPU": 1}
        cores_of_node, sharing = int(min((n["CPU"] for n in nodes), default=1)), per_node or self.count
        return {"CPU": cores_of_node // sharing or cluster.share(cores_of_node, sharing)}

    def possible(self, free: bool = False) -> int:
        """How many of them the cluster has room for: in all, or in what no job has taken."""
        claim = {name: amount for name, amount in self._claim().items() if amount}
        unclaimed = _state().available_resources_per_node() if free else {}
        nodes = [unclaimed.get(node["NodeID"], {}) if free else node["Resources"] for node in _nodes()]
        room = (min(node.get(name, 0) / need for name, need in claim.items()) for node in nodes)
        return min(sum(int(ranks + 1e-6) for ranks in room), self.count)

    def launch(self, function: Callable[[], None], storage: Path, fewest: int | None = None) -> Future[None]:
        """Starts the ranks and returns at once: all, or with `fewest` as many as there is room for."""
        claim = self._claim()
        fewest = fewest and max(fewest, self.possible(free=True))  # Ray Train learns of a new node late
        os.environ.setdefault("RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S", "180")
        from pyarrow.fs import FSSpecHandler, PyFileSystem
        from ray import train
        from ray.train.torch import TorchTrainer

        def on_rank() -> None:
            drivers.refuse_unusable_gpu(assigned=self.accelerator is not None)
            devices.take_own()
            function()

        notes: dict[str, Any] = {"storage_path": str(storage)}
        if is_remote(storage):
            remote = cast(Any, storage)
            notes = {
                "storage_path": remote.path,
                "storage_filesystem": PyFileSystem(FSSpecHandler(remote.fs)),
            }
        trainer = TorchTrainer(
            on_rank,
            torch_config=_torch_config(cluster.is_private()),
            scaling_config=train.ScalingConfig(
                num_workers=(fewest, self.count) if fewest and fewest < self.count else self.count,
                use_gpu="GPU" in claim,
                resources_per_worker=claim,
                elastic_resize_monitor_interval_s=float("inf"),  # Ray would resize without saving first
            ),
            run_config=train.RunConfig(
                **notes, failure_config=train.FailureConfig(max_preemption_failures=0)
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


def wanted(workers: int | None, per_node: int | None) -> Ranks:
    """By default, a rank for each accelerator, or else one."""
    kind = _accelerator()
    have = cluster.count(kind) if kind else 0
    if workers and cluster.is_private():
        if 0 < have < workers:
            progress.say(
                f"There are only {have} GPUs for {workers} workers, so {have} train. The result is the same."
            )
            return Ranks(have, accelerator=kind)
        if per_node and per_node < workers:
            progress.say("RAY_ADDRESS is not set, so all ranks run on this machine, grouped as if in nodes.")
    ranks = Ranks(workers or have or 1, per_node, kind)
    if not (kind or cluster.is_private()):
        progress.say("The cluster has no accelerator now, so this trains on its CPUs.")
    if (possible := ranks.possible()) < ranks.count:
        progress.say(f"The cluster has room for {possible} ranks. Training waits until it has {ranks.count}.")
    return ranks


class RanksFailed(RuntimeError):
    """`lost` tells a dead process or link, which a new start may mend, from an error in the work itself."""

    def __init__(self, cause: str, lost: bool) -> None:
        super().__init__(cause)
        self.lost = lost


def _explained(error: BaseException, storage: Path) -> BaseException:
    failures = getattr(error, "worker_failures", {})
    if refusal := next((cause for cause in failures.values() if isinstance(cause, InputError)), None):
        return refusal
    if "Unable to set up cluster storage" in str(error):
        return InputError(f"Not every node can see {storage.parent.parent}. Use a shared folder or s3://.")
    signs = ("HealthCheck", "ActorDied", "reempt", "Dist", "Connection", "Timed out", "timed out")
    causes = {rank: f"{type(cause).__name__}: {str(cause).strip()}" for rank, cause in failures.items()}
    # A dead rank makes the others' collectives fail, so it is the better explanation.
    rank = min(causes, key=lambda rank: "HealthCheck" not in causes[rank], default=None)
    cause = str(error) if rank is None else f"rank {rank}: {causes[rank]}"
    failed = RanksFailed(cause.splitlines()[0][:300], lost=any(sign in cause for sign in signs))
    failed.__cause__ = error
    return failed


def wait_for_verdicts() -> None:
    """Until each node has answered or is known to be dead: Ray notices a loss later than the ranks do."""
    ray = cluster.connect()
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

    ping, deadline = (
        ray.remote(num_cpus=0, max_retries=0)(lambda: None),
        time.monotonic() + _SECONDS_FOR_A_SILENT_NODE,
    )
    for answer in [ping.options(scheduling_strategy=OnNode(n["NodeID"], False)).remote() for n in _nodes()]:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(answer, timeout=max(deadline - time.monotonic(), 0))


def _nodes() -> list[dict[str, Any]]:
    """Those that can take ranks."""
    leaving = _state().get_draining_nodes()
    return [node for node in cluster.connect().nodes() if node["Alive"] and node["NodeID"] not in leaving]


def _state() -> Any:
    cluster.connect()
    from ray._private.state import state

    return state


def leaving_hosts() -> set[str]:
    """Of nodes that were given notice, as an evicted pod or a spot machine is."""
    leaving, nodes = _state().get_draining_nodes(), cluster.connect().nodes()
    return {node["NodeManagerHostname"] for node in nodes if node["Alive"] and node["NodeID"] in leaving}


def _accelerator() -> str | None:
    return next((kind for kind in _ACCELERATORS if cluster.count(kind)), None)


def _torch_config(private: bool) -> Any:
    """Ray's own set-up, but for the back end, which is the accelerator's, and the place where ranks meet."""
    from ray.train.torch import TorchConfig

    class Backend(TorchConfig().backend_cls):  # type: ignore[misc]
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            worker_group.execute(_join, worker_group.execute_single(0, _meeting_place, private))

    class Config(TorchConfig):
        backend_cls = Backend

    return Config()


def _meeting_place(private: bool) -> str:
    if private:  # a file, because torch's TCP store listens on every interface
        return (Path(tempfile.mkdtemp(dir=os.environ["EMBODIA_CLUSTER"])) / "store").as_uri()
    address = cluster.own_address()
    with socket.create_server(("", 0)) as free:
        return f"tcp://{f'[{address}]' if ':' in address else address}:{free.getsockname()[1]}"


def _join(meeting: str) -> None:
    import ray.train.torch

    context, address = ray.train.get_context(), cluster.own_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(one.address == address for one in addresses):  # gloo would go by the host's name
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ["LOCAL_WORLD_SIZE"] = str(context.get_local_world_size())
    termination.listen()
    index = ray.train.torch.get_device().index
    os.environ["LOCAL_RANK"] = str(context.get_local_rank() if index is None else index)
    devices.join_ranks(
        init_method=meeting, rank=context.get_world_rank(), world_size=context.get_world_size()
    )
