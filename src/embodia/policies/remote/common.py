"""This module holds what the policy server and its client share: their errors and the API key."""

import os

from embodia.errors import InputError

# The server replies with this text, and our client recognises it.
NOT_FINITE = "The policy gave an action that is not finite, which no robot should be sent."
API_KEY = "EMBODIA_API_KEY"  # the environment variable, for the server and the client


class Malformed(ValueError):
    """This error means that a message breaks the protocol. Its text names the key at fault."""


class ServerFault(RuntimeError):
    """This error means that a policy server failed, went away or did not answer in time."""


def api_key() -> str | None:
    """Return the API key from the environment, or None if there is none.

    A key from a file often ends in a line break, which is stripped. Any other character that a header cannot
    hold is refused here, as the HTTP library's own error would show the key.
    """
    key = os.environ.get(API_KEY, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{API_KEY} holds a character that no HTTP header can. Use letters and digits.")
    return key or None
