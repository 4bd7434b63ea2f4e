"""This package speaks openpi's websocket protocol for policies, and OpenAI's chat protocol for planners."""

from embodia.policies.remote.common import (
    API_KEY,
    CA_FILE,
    NOT_FINITE,
    PLANNER_API_KEY,
    Malformed,
    ServerFault,
    api_key,
    client_environment,
)

__all__ = [
    "API_KEY",
    "CA_FILE",
    "NOT_FINITE",
    "PLANNER_API_KEY",
    "Malformed",
    "ServerFault",
    "api_key",
    "client_environment",
]
