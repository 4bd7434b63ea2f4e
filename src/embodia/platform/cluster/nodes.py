"""This module tells which nodes of the Ray cluster can take work, and what is free on them."""

import contextlib
import time
from typing import Any

from embodia.platform import cluster

_SECONDS_FOR_A_SILENT_NODE = 120


def usable() -> list[dict[str, Any]]:
    """Return Ray's descriptions of the nodes that are alive and not about to leave."""
    leaving = _state().get_draining_nodes()
    return [node for node in cluster.connect().nodes() if node["Alive"] and node["NodeID"] not in leaving]


def free_resources() -> list[dict[str, float]]:
    """Return, for each usable node, the resources that no job has taken."""
    free = _state().available_resources_per_node()
    return [free.get(node["NodeID"], {}) for node in usable()]


def in_turn(index: int) -> Any:
    """Return the scheduling strategy that deals process number `index` to the nodes that have cores.

    Ray's own SPREAD puts actors that claim nothing on any node, even all on one or on a head without cores.
    """
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    with_cores = sorted(node["NodeID"] for node in usable() if node["Resources"].get("CPU"))
    if not with_cores:
        return "SPREAD"
    return NodeAffinitySchedulingStrategy(with_cores[index % len(with_cores)], soft=True)


def leaving_hosts() -> set[str]:
    """Return the host names of nodes that were given notice, as an evicted pod or a spot machine is."""
    leaving = _state().get_draining_nodes()
    nodes = cluster.connect().nodes()
    return {node["NodeManagerHostname"] for node in nodes if node["Alive"] and node["NodeID"] in leaving}


def wait_until_losses_are_known() -> None:
    """Wait until each node has answered or is known to be dead. Ray notices a loss later than ranks do."""
    ray = cluster.connect()
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ping = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
    deadline = time.monotonic() + _SECONDS_FOR_A_SILENT_NODE
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in usable()]
    answers = [ping.options(scheduling_strategy=place).remote() for place in places]
    for answer in answers:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(answer, timeout=max(deadline - time.monotonic(), 0))


def _state() -> Any:
    cluster.connect()
    from ray._private.state import state

    return state
