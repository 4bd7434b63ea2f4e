"""This module opens a connection to a policy server, with the user's key and certificate authority."""

import os
import ssl
from http import HTTPStatus
from pathlib import Path

from pydantic import ValidationError
from websockets.exceptions import ConnectionClosed, InvalidMessage, InvalidStatus, WebSocketException
from websockets.sync import client

from embodia.errors import InputError
from embodia.policies.remote import API_KEY, CA_FILE, Malformed, ServerFault, api_key, wire
from embodia.policies.remote.metadata import ServerMetadata

_OPEN_TIMEOUT = 30.0  # seconds
_MAX_REPLY_BYTES = 256 << 20  # NVIDIA's server may add the video that it imagined
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def connect(address: str) -> tuple[client.ClientConnection, ServerMetadata | None]:
    """Open a connection, and return it with the server's metadata if the server is Embodia's."""
    connection = _open(address)
    try:
        return connection, ServerMetadata.of_message(wire.unpack(connection.recv(_OPEN_TIMEOUT)))
    except ValidationError as error:
        connection.close()
        raise InputError(f"{address} is served by another version of Embodia. Use the same one.") from error
    except (TimeoutError, ConnectionClosed, Malformed) as error:
        connection.close()
        raise ServerFault(f"{address} did not open with metadata, as an openpi server does.") from error


def _open(address: str) -> client.ClientConnection:
    key = api_key()
    uses_tls = address.startswith("wss://")
    try:
        return client.connect(
            address,
            ssl=trusted_authorities() if uses_tls else None,
            additional_headers={"Authorization": f"Api-Key {key}"} if key else None,
            compression=None,
            proxy=None,
            max_size=_MAX_REPLY_BYTES,
            open_timeout=_OPEN_TIMEOUT,
            close_timeout=1,
            legacy=True,  # the connection outlives this function
            ping_interval=None,  # many servers answer no ping while they compute
        )
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"The certificate of {address} is not trusted ({error.verify_message.rstrip('.')}). Connect by a "
            f"name that it lists, and put the path of your authority's certificate in {CA_FILE}."
        ) from error
    except (OSError, WebSocketException) as error:
        if isinstance(error, InvalidStatus) and error.response.status_code in _REFUSALS:
            raise InputError(f"{address} refused the connection. Put its key in {API_KEY}.") from error
        is_misunderstood = isinstance(error, ssl.SSLError | InvalidMessage)
        hint = " A server with TLS needs wss://, and one without needs ws://." if is_misunderstood else ""
        raise ServerFault(f"{address} cannot be reached ({error}).{hint}") from error


def trusted_authorities() -> ssl.SSLContext:
    """Return a context that trusts the system's authorities, and the user's own."""
    context = ssl.create_default_context()
    file = os.environ.get(CA_FILE)
    if file:
        try:
            context.load_verify_locations(Path(file).expanduser())
        except OSError as error:
            raise InputError(
                f"{CA_FILE} names {file}, which is missing or holds no certificate. Give a PEM file."
            ) from error
    return context
