"""Ray Train: one function on every rank, in a process group."""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

from embodia.errors import InputError
from embodia.platform import cluster


def default_count() -> int:
    """A rank for each GPU, or else one."""
    return cluster.count("GPU") or 1


def launch(function: Callable[[], None], ranks: int, storage: Path) -> Future[None]:
    """Starts the ranks and returns at once. Ray Train keeps its own notes under `storage`."""
    cores, gpus = cluster.count("CPU"), cluster.count("GPU")
    if 0 < gpus < ranks and cluster.is_private():
        raise InputError(
            f"{ranks} workers were asked for, and this machine has {gpus} GPUs. Lower --workers."
        )
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer

    def on_rank() -> None:
        function()

    # Ray gives a rank as many threads as it claims cores. On GPUs those go to the loader.
    claim = cores // max(ranks, gpus) or cluster.share(cores, ranks)
    trainer = TorchTrainer(
        on_rank,
        torch_config=_loopback_config() if cluster.is_private() else TorchConfig(),
        scaling_config=train.ScalingConfig(
            num_workers=ranks,
            use_gpu=gpus > 0,
            resources_per_worker={"CPU": claim if gpus or cluster.is_private() else 1, "GPU": min(gpus, 1)},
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
    dist.init_process_group(backend, init_method=meeting, rank=rank, world_size=world)
