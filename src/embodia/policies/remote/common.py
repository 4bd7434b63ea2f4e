"""This module holds what the policy server and its client share: their errors and their environment."""

import os
from pathlib import Path

from embodia.errors import InputError

# The server replies with this text, and our client recognises it.
NOT_FINITE = "The policy gave an action that is not finite, which no robot should be sent."
API_KEY = "EMBODIA_API_KEY"  # the environment variable, for the server and the client
# A chat server may be another company's, so it is never sent the key of a policy server.
PLANNER_API_KEY = "EMBODIA_PLANNER_API_KEY"
CA_FILE = "EMBODIA_CA_FILE"  # the environment variable with which a client trusts a private authority


class Malformed(ValueError):
    """This error means that a message breaks the protocol. Its text names the key at fault."""


class ServerFault(RuntimeError):
    """This error means that a server failed, went away or did not answer in time."""


def api_key(variable: str = API_KEY) -> str | None:
    """Return an API key from the environment, or None if there is none.

    A key from a file often ends in a line break, which is stripped. Any other character that a header cannot
    hold is refused here, as the HTTP library's own error would show the key.
    """
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds a character that no HTTP header can. Use letters and digits.")
    return key or None


def client_environment() -> dict[str, str]:
    """Return the variables with which a worker, which may run in another folder, reaches the same servers."""
    variables = {name: os.environ[name] for name in (API_KEY, PLANNER_API_KEY) if name in os.environ}
    if os.environ.get(CA_FILE):
        variables[CA_FILE] = str(Path(os.environ[CA_FILE]).expanduser().absolute())
    return variables
