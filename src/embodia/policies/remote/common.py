"""openpi's websocket protocol: its frames, its observation keys, and a client."""

import os

from embodia.errors import InputError

NOT_FINITE = "The policy gave an action that is not finite, which no robot should be sent."
API_KEY = "EMBODIA_API_KEY"  # the environment variable, for the server and the client


class Malformed(ValueError):
    """A message that breaks the protocol. The text names the key."""


class ServerFault(RuntimeError):
    """A policy server failed, went away or did not answer in time."""


def api_key() -> str | None:
    """A key from a file often ends in a line break, and a bad header's error would show it."""
    key = os.environ.get(API_KEY, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{API_KEY} holds a character that no HTTP header can. Use letters and digits.")
    return key or None
