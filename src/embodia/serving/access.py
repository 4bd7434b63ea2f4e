"""This module decides where the server listens, and which clients it lets in."""

import hmac
import ipaddress
import socket
from http import HTTPStatus

from websockets.datastructures import Headers

from embodia.errors import InputError
from embodia.policies.remote import API_KEY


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


def refusal(headers: Headers, key: str | None) -> tuple[HTTPStatus, str] | None:
    """Return the status and text with which to refuse a request, or None to let it in."""
    if _may_be_from_another_site(headers, key):
        return HTTPStatus.FORBIDDEN, "Web pages cannot use this server.\n"
    authorization = "".join(headers.get_all("Authorization"))
    if key and not hmac.compare_digest(_bytes(authorization), _bytes(f"Api-Key {key}")):
        return HTTPStatus.UNAUTHORIZED, "Send the header 'Authorization: Api-Key <key>'.\n"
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
