"""This package speaks openpi's websocket protocol: its frames, its observation keys, and a client."""

from embodia.policies.remote.common import API_KEY, NOT_FINITE, Malformed, ServerFault, api_key

__all__ = ["API_KEY", "NOT_FINITE", "Malformed", "ServerFault", "api_key"]
