"""This module takes passwords, signatures, tokens and keys out of whatever is shown or stored."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any, TextIO, cast

MASK = "***"

_MIN_SECRET_LENGTH = 8  # a shorter value would match ordinary words
# This matches the name of a variable or key that holds a secret, such as HF_TOKEN or api_key.
_SECRET_NAME = re.compile(
    r"(?:^|[_.-])(?:token|secret|password|passphrase|(?:api|access|account|secret)_?key(?:_id)?)$", re.I
)
# This matches the credentials in a URL, from "://" to "@".
_URL_CREDENTIALS = re.compile(
    r""":// (?: [^/\s:\[]* : (?!\d+\b(?!@)) [^\s@]* @ (?:[^/\s@]*@)*  # user:password@, not host:port/name@
              | [^/\s:]* : [^/\s]* @  # a password that starts like a port
              | (?: (?<=http://) | (?<=https://) | (?<=ws://) | (?<=wss://) ) [^/\s]* @ )  # token@
    """,
    re.X,
)
# This matches a URL with a query, or a path with one in an HTTP client's error. Group 1 precedes the "?".
_URL_QUERY = re.compile(r"""(://[^\s?#'"]*|url: /[^\s?'"]*)\?[^\s'"]*[^\s'".,:)]""")
# This matches an Authorization header or a Hugging Face token. Group 1 precedes the header's secret.
_TOKEN = re.compile(r"""(authorization(?:\W{1,6}\w[\w-]* |: (?=\S+$)))[^\s'"]+|\bhf_[a-z0-9]{30,}""", re.I)


def public_address(text: str) -> str:
    """Strip each URL in `text` of its credentials, and of its query, which may be a signature."""
    without_credentials = _URL_CREDENTIALS.sub("://", text)
    return _URL_QUERY.sub(r"\1", without_credentials)


def redacted[T](value: T) -> T:
    """Return text, or anything that JSON can hold, without its secrets.

    A key that is named like a secret loses its value. Tuples come back as lists.
    """
    if isinstance(value, Mapping):
        return cast(T, {key: _redacted_item(key, item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return cast(T, [redacted(item) for item in value])
    if not isinstance(value, str):
        return value
    text = _TOKEN.sub(rf"\1{MASK}", public_address(value))
    for secret in _secrets_in_environment():
        text = text.replace(secret, MASK)
    return cast(T, text)


def _redacted_item(key: Any, item: Any) -> Any:
    if isinstance(item, str) and _SECRET_NAME.search(str(key)):
        return MASK
    return redacted(item)


def _secrets_in_environment() -> list[str]:
    """Return the values of the secret variables, longest first, as one may contain another."""
    values = (os.environ.get(name, "").strip() for name in os.environ if _SECRET_NAME.search(name))
    secrets = [value for value in values if len(value) >= _MIN_SECRET_LENGTH]
    return sorted(secrets, key=len, reverse=True)


class _RedactingStream:
    """This class wraps a text stream, and redacts whatever is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        """Write `text` without its secrets. Return its whole length, or it would look like a short write."""
        self._stream.write(redacted(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def guard_stderr() -> None:
    """Redact everything that Python writes to stderr from now on, such as tracebacks and libraries' logs."""
    if not isinstance(sys.stderr, _RedactingStream):
        sys.stderr = _RedactingStream(sys.stderr)
