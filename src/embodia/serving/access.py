"""This module decides where the server listens, how it encrypts, and which clients it lets in."""

import hmac
import ipaddress
import socket
import ssl
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import NoReturn

from websockets.datastructures import Headers

from embodia.errors import InputError
from embodia.policies.remote import API_KEY

# These words may stand before the key in the header. The first is the protocol's own.
POLICY_SCHEMES = ("Api-Key",)
CHAT_SCHEMES = ("Bearer", "Api-Key")


def bind(host: str, port: int, key: str | None) -> socket.socket:
    """Bind the server's socket. An address that other machines can reach is refused unless there is a key.

    The socket does not listen yet, so clients are refused, and retry, until the policy is loaded.
    """
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host} is not an address. Give one of this machine's.") from error
    ipv4 = [candidate for candidate in candidates if candidate[0] == socket.AF_INET]
    family, *_, address = (ipv4 or candidates)[0]
    if not key and not _is_loopback(str(address[0])):
        raise InputError(
            f"Other machines can reach {host}, so it needs a key. Set {API_KEY} here, and give it to clients."
        )
    bound = socket.socket(family)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise InputError(
            f"Port {port} of {host} cannot be used ({error.strerror}). Give another --port or --host."
        ) from error
    return bound


def tls_context(certificate: str | Path | None, private_key: str | Path | None) -> ssl.SSLContext | None:
    """Load the server's certificate, if it has one. The private key may lie in the same PEM file."""
    if certificate is None:
        if private_key is not None:
            raise InputError("--tls-key needs its certificate. Give that with --tls-cert.")
        return None
    certificate_file = Path(certificate).expanduser()
    key_file = Path(private_key or certificate).expanduser()
    for file in (certificate_file, key_file):
        if not file.is_file():
            raise InputError(f"{file} is not a file. Give PEM files to --tls-cert and --tls-key.")

    def refuse_password() -> NoReturn:
        raise InputError(f"{key_file} needs a password. Decrypt it with `openssl pkey`, and give that file.")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate_file, key_file, refuse_password)
    except OSError as error:
        raise InputError(
            f"{certificate_file} and {key_file} cannot be used for TLS ({error.strerror}). Give a "
            "certificate to --tls-cert and its own private key to --tls-key, both as PEM files."
        ) from error
    return context


def refusal(
    headers: Headers, key: str | None, schemes: Sequence[str] = POLICY_SCHEMES
) -> tuple[HTTPStatus, str] | None:
    """Return the status and text with which to refuse a request, or None to let it in."""
    if _may_be_from_another_site(headers, key):
        return HTTPStatus.FORBIDDEN, "Web pages cannot use this server.\n"
    sent = _bytes("".join(headers.get_all("Authorization")))
    if key and not any(hmac.compare_digest(sent, _bytes(f"{scheme} {key}")) for scheme in schemes):
        return HTTPStatus.UNAUTHORIZED, f"Send the header 'Authorization: {schemes[0]} <key>'.\n"
    return None


def names_loopback(host: str) -> bool:
    """Tell whether a Host header names loopback. Its port is ignored, as that may be a tunnel's."""
    without_port = host.rpartition(":")[0].strip("[]")
    return _is_loopback(without_port or host)


def _may_be_from_another_site(headers: Headers, key: str | None) -> bool:
    """Tell whether a web page may have sent a request. Any page that the user has open can dial loopback."""
    origins = headers.get_all("Origin")
    if not origins:
        return False
    host = next(iter(headers.get_all("Host")), "")
    # Some client libraries send the server's own origin, so that one is allowed.
    if any(origin.partition("://")[2] != host for origin in origins):
        return True
    # A page can point its own name at loopback, which makes the origin match. It would not know the key.
    return not key and not names_loopback(host)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
