"""Ray Train: one function on every rank, in a process group."""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from threading import Thread
from typing import Any

from embodia.errors import InputError
from embodia.platform import cluster, progress

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # Ray's own default; ranks wait for each other's checkpoint files


def count(asked: int | None) -> int:
    """By default, a rank for each GPU, or else one."""
    gpus = cluster.count("GPU")
    if asked and 0 < gpus < asked:
        if cluster.is_private():
            progress.say(
                f"There are only {gpus} GPUs for {asked} workers, so {gpus} train. The result is the same."
            )
            return gpus
        progress.say(f"The cluster has {gpus} GPUs. Training waits until it has {asked}.")
    return asked or gpus or 1


def _resources(ranks: int) -> dict[str, float]:
    """Ray gives a rank as many threads as it claims cores."""
    nodes = [node["Resources"] for node in cluster.connect().nodes() if node["Alive"]]
    if cores_per_gpu := [node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU")]:
        return {"CPU": min(cores_per_gpu), "GPU": 1}
    cores = cluster.count("CPU")
    return {"CPU": (cores // ranks or cluster.share(cores, ranks)) if cluster.is_private() else 1}


def launch(function: Callable[[], None], ranks: int, storage: Path) -> Future[None]:
    """Starts the ranks and returns at once. Ray Train keeps its own notes under `storage`."""
    resources = _resources(ranks)
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer

    def on_rank() -> None:
        function()

    trainer = TorchTrainer(
        on_rank,
        torch_config=_loopback_config() if cluster.is_private() else TorchConfig(),
        scaling_config=train.ScalingConfig(
            num_workers=ranks, use_gpu="GPU" in resources, resources_per_worker=resources
        ),
        run_config=train.RunConfig(storage_path=str(storage)),
    )
    finished: Future[None] = Future()

    def fit() -> None:
        try:
            trainer.fit()
            finished.set_result(None)
        except BaseException as error:
            failures = getattr(error, "worker_failures", {}).values()
            finished.set_exception(next((e for e in failures if isinstance(e, InputError)), error))

    # In the main thread, Ray Train would take over Ctrl-C and exit 0.
    Thread(target=fit, daemon=True).start()
    return finished


def _loopback_config() -> Any:
    """Ranks on one machine meet through a file, because torch's TCP store listens on every interface."""
    from ray.train.backend import Backend
    from ray.train.torch import TorchConfig

    class FileBackend(Backend):
        share_cuda_visible_devices = True

        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            meeting = Path(tempfile.mkdtemp(dir=os.environ["EMBODIA_CLUSTER"])) / "store"
            worker_group.execute(_join_process_group, meeting.as_uri())

    class FileConfig(TorchConfig):
        backend_cls = FileBackend

    return FileConfig()


def _join_process_group(meeting: str) -> None:
    import ray.train.torch
    import torch.distributed as dist

    context = ray.train.get_context()
    backend = dist.get_default_backend_for_device(ray.train.torch.get_device())
    rank, world = context.get_world_rank(), context.get_world_size()
    dist.init_process_group(
        backend, init_method=meeting, rank=rank, world_size=world, timeout=_COLLECTIVE_TIMEOUT
    )
