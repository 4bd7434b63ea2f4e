"""openpi's websocket protocol: its frames, its observation keys, and a client."""

API_KEY = "EMBODIA_API_KEY"  # the environment variable, for the server and the client


class Malformed(ValueError):
    """A message that breaks the protocol. The text names the key."""


class ServerFault(RuntimeError):
    """A policy server failed, went away or did not answer in time."""
