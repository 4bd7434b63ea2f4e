"""This module probes the services that commands talk to: Ray and MLflow."""

import os
import socket
import tempfile
from urllib.parse import urlsplit

from embodia.errors import InputError
from embodia.platform import cluster, tracking
from embodia.platform.code import code_version
from embodia.platform.tracking import mlflow_store, outbox

_TIMEOUT_SECONDS = 10


def probe_ray() -> str:
    """Run a task on each node of the Ray cluster, and check that all have this version of Embodia."""
    if not cluster.is_private():
        _require_listener(os.environ["RAY_ADDRESS"])
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EMBODIA_HOME"] = folder  # or this cluster's logs would replace those of one that failed
        try:
            versions = _versions_of_nodes()
            cores = cluster.count("CPU")
            gpus = cluster.count("GPU")
        finally:
            cluster.disconnect()
    for host, version in versions:
        if version != code_version():
            raise InputError(
                f"This is Embodia {code_version()}, and {host} has {version}. Install the same on every node."
            )
    subject = "A private cluster" if cluster.is_private() else f"The cluster at {os.environ['RAY_ADDRESS']}"
    return f"{subject} ran a task on each node. Nodes: {len(versions)}, cores: {cores}, GPUs: {gpus}."


def _require_listener(address: str) -> None:
    """Fail at once if nothing listens at a cluster's address. Ray itself would try for minutes."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if url.port:
            socket.create_connection((url.hostname, url.port), _TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Ray cluster answers at RAY_ADDRESS={address} ({error}). "
            "Start it, or unset the variable to run on this machine."
        ) from error


def _versions_of_nodes() -> list[tuple[str, str]]:
    """Return each live node's host name, and its version of Embodia."""

    def version_on_node() -> str:
        from embodia.platform.code import code_version

        return code_version()

    ray = cluster.connect()
    task = ray.remote(num_cpus=0, max_retries=0)(version_on_node)
    nodes = [node for node in ray.nodes() if node["Alive"]]
    futures = []
    for node in nodes:
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        futures.append(task.options(scheduling_strategy=on_node).remote())
    hosts = [node["NodeManagerHostname"] for node in nodes]
    return list(zip(hosts, ray.get(futures), strict=True))


def probe_mlflow() -> str:
    """Open MLflow's store, and count the commands whose records have not reached it yet."""
    mlflow_store.open_store()
    waiting = len(outbox.pending_outboxes(tracking.outboxes()))
    detail = f"{mlflow_store.server() or mlflow_store.database()} answers."
    if waiting:
        detail += f" Commands that are running, or whose records wait: {waiting}."
    return detail
