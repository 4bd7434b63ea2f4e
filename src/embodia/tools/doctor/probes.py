"""What `doctor` tries. A probe returns what it found, or raises."""

import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from embodia.errors import InputError
from embodia.platform import cluster, tracking
from embodia.platform.code import code_version
from embodia.platform.storage import locks
from embodia.platform.storage.files import home, write_json
from embodia.platform.tracking import mlflow_store, outbox

_GIB = 2**30
_LEAST_FREE = 2 * _GIB
_SECONDS_TO_ANSWER = 10
_DECODERS = ("h264", "hevc", "libdav1d", "mjpeg", "png")


class Absent(Exception):
    """Something optional is not there."""


@dataclass(frozen=True)
class Probe:
    run: Callable[[], str]
    fix: str  # for a crash, a hang, or an error that does not bring its own


def accelerators() -> str:
    import torch

    from embodia.platform import devices, drivers

    drivers.refuse_unusable_gpu()
    if (kind := devices.kind().type) == "cpu":
        raise Absent("There is none, so training runs on the CPU, which suits only tiny models.")
    found = [torch.device(kind, index) for index in range(torch.accelerator.device_count())]
    for device in found:
        ones = torch.ones(64, 64, dtype=torch.bfloat16, device=device)
        if not (ones @ ones == 64).all():
            raise RuntimeError(f"{device} multiplies wrongly")
    return f"{len(found)} x {kind} with {min(map(devices.memory, found)) / _GIB:.0f} GiB compute in bfloat16."


def compiler() -> str:
    import torch

    from embodia.platform import compiling, devices

    if obstacle := compiling.obstacle(devices.current(), torch.bfloat16):
        raise Absent(f"{obstacle} Training runs eagerly, which is slower.")
    return "torch.compile compiled a bfloat16 function, and its values are right."


def collectives() -> str:
    import torch

    on_devices = torch.accelerator.is_available() and torch.accelerator.device_count() > 1
    ranks = torch.accelerator.device_count() if on_devices else 2
    with tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, on_devices, Path(folder, "meeting").as_uri())
        start = "spawn" if torch.accelerator.is_available() else "fork"  # a driver does not survive a fork
        torch.multiprocessing.start_processes(_all_reduce, arguments, ranks, start_method=start)
    return (
        f"An all-reduce between {ranks} processes on {'their devices' if on_devices else 'the CPU'} is right."
    )


def _all_reduce(rank: int, ranks: int, on_devices: bool, meeting: str) -> None:
    import torch
    import torch.distributed as dist

    from embodia.platform import devices

    os.environ["LOCAL_RANK"] = str(rank)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    if on_devices:
        devices.join_ranks(init_method=meeting, rank=rank, world_size=ranks)
    else:
        dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=ranks)
    values = torch.full((1 << 20,), rank + 1.0, device=devices.current() if on_devices else "cpu")
    dist.all_reduce(values)
    if not (values == ranks * (ranks + 1) / 2).all():
        raise RuntimeError("an all-reduce gave a wrong sum")
    dist.destroy_process_group()


def vulkan() -> str:
    from embodia.simulators import vulkan

    if not find_spec("mani_skill"):
        raise Absent("Only ManiSkill needs it. It is the extra `sim`, as in: pip install '.[sim]'")
    vulkan.select()
    return f"ManiSkill has a driver: {os.environ.get('VK_ICD_FILENAMES', 'the one of the system')}."


def codecs() -> str:
    import av
    import numpy as np

    from embodia.datasets.video import encoding

    if missing := [name for name in (*_DECODERS, "libx264") if name not in av.codecs_available]:
        raise RuntimeError(f"PyAV lacks {', '.join(missing)}")
    pictures = np.stack([np.full((32, 32, 3), shade, np.uint8) for shade in (40, 120, 200)])
    with tempfile.TemporaryDirectory() as folder:
        encoding.encode(file := Path(folder, "probe.mp4"), pictures, 10)
        with av.open(str(file)) as container:
            read = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    if not np.allclose(read, pictures, atol=8):
        raise RuntimeError("a video came back with other colours")
    return "H.264 is written and read back, and HEVC, AV1, JPEG and PNG have decoders."


def ray() -> str:
    if not cluster.is_private():
        _knock(os.environ["RAY_ADDRESS"])
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EMBODIA_HOME"] = folder  # or this cluster's logs would replace those of one that failed
        try:
            versions, cores, gpus = _versions_of_nodes(), cluster.count("CPU"), cluster.count("GPU")
        finally:
            cluster.disconnect()
    if others := [f"{host} has {version}" for host, version in versions if version != code_version()]:
        raise InputError(
            f"This is Embodia {code_version()}, and {others[0]}. Install the same on every node."
        )
    which = "A private cluster" if cluster.is_private() else f"The cluster at {os.environ['RAY_ADDRESS']}"
    return f"{which} ran a task on each node. Nodes: {len(versions)}, cores: {cores}, GPUs: {gpus}."


def _knock(address: str) -> None:
    """Ray itself would try for minutes."""
    try:
        if port := (url := urlsplit(address if "://" in address else f"//{address}")).port:
            socket.create_connection((url.hostname, port), _SECONDS_TO_ANSWER).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Ray cluster answers at RAY_ADDRESS={address} ({error}). "
            "Start it, or unset the variable to run on this machine."
        ) from error


def _versions_of_nodes() -> list[tuple[str, str]]:
    def version() -> str:
        from embodia.platform.code import code_version

        return code_version()

    ray = cluster.connect()
    task, nodes = ray.remote(num_cpus=0, max_retries=0)(version), [n for n in ray.nodes() if n["Alive"]]
    on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    answers = ray.get([task.options(scheduling_strategy=on_node(n["NodeID"], False)).remote() for n in nodes])
    return [(node["NodeManagerHostname"], answer) for node, answer in zip(nodes, answers, strict=True)]


def mlflow() -> str:
    mlflow_store.open_store()
    waiting = len(outbox.left_in(tracking.outboxes()))
    more = f" Commands that are running, or whose records wait: {waiting}." if waiting else ""
    return f"{mlflow_store.server() or mlflow_store.database()} answers.{more}"


def storage() -> str:
    from embodia.platform.storage import s3

    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home()) as folder, locks.hold(Path(folder, "lock")):
        write_json(Path(folder, "probe.json"), {})
    if not (endpoint := s3.endpoint()):
        return f"{home()} takes files and locks. S3 was not tried, as AWS_ENDPOINT_URL is not set."
    return f"{home()} takes files and locks. {_try_s3(endpoint)}"


def _try_s3(endpoint: str) -> str:
    import botocore.session
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # without keys, it would ask a cloud's address for some
    once: Any = {"total_max_attempts": 1}
    config = Config(connect_timeout=_SECONDS_TO_ANSWER, read_timeout=_SECONDS_TO_ANSWER, retries=once)
    keys = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
    try:
        botocore.session.Session().create_client("s3", endpoint_url=endpoint, config=config).list_buckets()
    except NoCredentialsError as error:
        raise InputError(f"There are no credentials for {endpoint}. {keys}") from error
    except ClientError as error:
        if (code := error.response.get("Error", {}).get("Code")) != "AccessDenied":
            raise InputError(f"{endpoint} refuses us ({code}). Check AWS_ENDPOINT_URL. {keys}") from error
        return f"{endpoint} answers, but these keys may not list its buckets."
    except (BotoCoreError, ValueError) as error:
        raise InputError(
            f"S3 at {endpoint} cannot be reached ({type(error).__name__}). Check the network, AWS_PROFILE, "
            "and that AWS_ENDPOINT_URL is your server's http:// or https:// address."
        ) from error
    return f"{endpoint} takes the credentials."


def disk() -> str:
    places = {
        "work in another folder": Path.cwd(),
        "set EMBODIA_HOME": next(filter(Path.exists, [home(), *home().parents])),
        "set TMPDIR": Path(tempfile.gettempdir()),
    }
    free = {path: shutil.disk_usage(path).free for path in places.values()}
    for otherwise, path in places.items():
        if free[path] < _LEAST_FREE:
            raise InputError(f"{path} has only {free[path] / _GIB:.1f} GiB free. Make room, or {otherwise}.")
    return f"Free: {', '.join(f'{size / _GIB:.0f} GiB in {path}' for path, size in free.items())}."


def robotwin() -> str:
    from embodia.simulators.robotwin import RoboTwin, checkout

    if not (os.environ.get(checkout.ROOT) or os.environ.get(checkout.PYTHON)):
        raise Absent(f"To use it, set {checkout.ROOT} and {checkout.PYTHON}.")
    found = checkout.Checkout.find()
    if not (tasks := [file.stem for file in found.root.glob("description/task_instruction/*.json")]):
        raise InputError(f"{found.root} has no task. Set {checkout.ROOT} to a whole checkout of RoboTwin 2.")
    simulator = RoboTwin(min(tasks), {})
    try:
        return f"{found.root} starts, with {simulator.setup().backend}."
    finally:
        simulator.close()


PROBES = {
    "accelerators": Probe(
        accelerators,
        "Check the driver with nvidia-smi or rocm-smi, and install the build of torch that suits it.",
    ),
    "compiler": Probe(compiler, "Install torch again."),
    "collectives": Probe(
        collectives,
        "Check GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, and give a container --ipc=host. With GPUs, "
        "try NCCL_P2P_DISABLE=1: if that helps, turn off ACS or the IOMMU.",
    ),
    "vulkan": Probe(vulkan, f"To install a driver, run: {sys.executable} -m embodia.simulators.vulkan"),
    "codecs": Probe(codecs, "Install PyAV's own build: pip install --force-reinstall --only-binary av av"),
    "ray": Probe(
        ray,
        "With RAY_ADDRESS, check it and RAY_AUTH_TOKEN, and that every node has this Python and Embodia. "
        "Without it, free some cores and memory.",
    ),
    "mlflow": Probe(mlflow, "Check MLFLOW_TRACKING_URI, or set EMBODIA_HOME to a local folder of yours."),
    "storage": Probe(
        storage, "Set EMBODIA_HOME to a folder that you may write to, on a disk with file locks."
    ),
    "disk": Probe(disk, "Check that this folder, EMBODIA_HOME and TMPDIR are mounted."),
    "robotwin": Probe(robotwin, "Finish installing RoboTwin, until one of its own tasks runs in its Python."),
}


def outcome(name: str) -> tuple[str, str]:
    """The status and the detail of a check."""
    try:
        return "ok", PROBES[name].run()
    except Absent as absent:
        return "absent", str(absent)
    except InputError as error:
        return "failed", str(error)
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        return "failed", f"{cause.rstrip('.')}. {PROBES[name].fix}"
