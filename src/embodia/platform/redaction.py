"""Takes passwords, signatures, tokens and keys out of whatever is shown or stored."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any, TextIO, cast

MASK = "***"

_SHORTEST = 8  # a shorter value would match ordinary words
_SECRET_NAME = re.compile(
    r"(?:^|[_.-])(?:token|secret|password|passphrase|(?:api|access|account|secret)_?key(?:_id)?)$", re.I
)
_IN_AN_ADDRESS = re.compile(
    r""":// (?: [^/\s:\[]* : (?!\d+\b(?!@)) [^\s@]* @ (?:[^/\s@]*@)*  # user:password@, not host:port/name@
              | [^/\s:]* : [^/\s]* @  # a password that starts like a port
              | (?: (?<=http://) | (?<=https://) | (?<=ws://) | (?<=wss://) ) [^/\s]* @ )  # token@
    """,
    re.X,
)
_QUERY = re.compile(r"""(://[^\s?#'"]*|url: /[^\s?'"]*)\?[^\s'"]*[^\s'".,:)]""")
_IN_A_HEADER = re.compile(
    r"""(authorization(?:\W{1,6}\w[\w-]* |: (?=\S+$)))[^\s'"]+|\bhf_[a-z0-9]{30,}""", re.I
)


def public_address(text: str) -> str:
    """Each URL without its credentials and its query, which may be a signature."""
    return _QUERY.sub(r"\1", _IN_AN_ADDRESS.sub("://", text))


def redacted[T](value: T) -> T:
    """Text, or what JSON can hold. A key that is named like a secret loses its value."""
    if isinstance(value, Mapping):
        secret = {key for key in value if isinstance(value[key], str) and _SECRET_NAME.search(str(key))}
        return cast(T, {key: MASK if key in secret else redacted(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return cast(T, [redacted(item) for item in value])
    if not isinstance(value, str):
        return value
    text = _IN_A_HEADER.sub(rf"\1{MASK}", public_address(value))
    for known in _of_the_environment():
        text = text.replace(known, MASK)
    return cast(T, text)


def _of_the_environment() -> list[str]:
    values = (os.environ.get(name, "").strip() for name in os.environ if _SECRET_NAME.search(name))
    return sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True)


class _Redacting:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redacted(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def guard_stderr() -> None:
    """For tracebacks, and for what libraries log."""
    if not isinstance(sys.stderr, _Redacting):
        sys.stderr = _Redacting(sys.stderr)
