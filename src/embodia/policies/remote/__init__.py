"""This package speaks openpi's websocket protocol: its frames, its observation keys, and a client."""

from embodia.policies.remote.common import (
    API_KEY,
    CA_FILE,
    NOT_FINITE,
    Malformed,
    ServerFault,
    api_key,
    client_environment,
)

__all__ = ["API_KEY", "CA_FILE", "NOT_FINITE", "Malformed", "ServerFault", "api_key", "client_environment"]
