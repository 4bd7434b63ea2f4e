"""Where the server listens, and whom it lets in."""

import hmac
import ipaddress
import socket
from http import HTTPStatus

from websockets.datastructures import Headers

from embodia.errors import InputError
from embodia.policies.remote import API_KEY


def bind(host: str, port: int, key: str | None) -> socket.socket:
    """It does not listen yet, so clients are refused, and retry, until the policy is loaded."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host} is not an address. Give one of this machine's.") from error
    family, *_, address = min(found, key=lambda about: about[0] != socket.AF_INET)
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
    # Any page that the user has open can dial loopback. Some libraries send the server's own origin.
    if origins := headers.get_all("Origin"):
        host = next(iter(headers.get_all("Host")), "")
        is_own = all(origin.partition("://")[2] == host for origin in origins)
        # A page can also point its own name at loopback.
        if not (is_own and (key or names_loopback(host))):
            return HTTPStatus.FORBIDDEN, "Web pages cannot use this server.\n"
    given = "".join(headers.get_all("Authorization"))
    if key and not hmac.compare_digest(_bytes(given), _bytes(f"Api-Key {key}")):
        return HTTPStatus.UNAUTHORIZED, "Send the header 'Authorization: Api-Key <key>'.\n"
    return None


def names_loopback(host: str) -> bool:
    """Of a Host header. Its port may be a tunnel's."""
    return _is_loopback(host.rpartition(":")[0].strip("[]") or host)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
