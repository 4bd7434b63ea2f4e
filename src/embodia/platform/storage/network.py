"""This module retries requests that fail for a moment, and reports lasting failures as the network's.

A damaged recording is set aside for good, whereas a command that lost the network can simply run again.
"""

import io
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.client import responses
from typing import Any

import tenacity

from embodia.errors import InputError, Unreachable
from embodia.platform.redaction import redacted

FIRST_WAIT_SECONDS = 0.5  # each further wait is twice as long
DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)

_ATTEMPTS = 6
_MOST_SECONDS = 120  # for all attempts, as a store's client may also retry within each
_LONGEST_RETRY_AFTER = 60  # seconds
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
# Trying again would not mend these errors, unless a server's answer or a lost connection lies behind them.
_LASTING_ERRORS = (FileNotFoundError, PermissionError, ImportError, ValueError, InputError)


def request[Result](location: str, call: Callable[[], Result]) -> Result:
    """Return the result of a call to a remote store, which is tried again after a passing failure.

    A failure that lasts raises `Unreachable`, whose message names `location` and the cause.
    """
    backoff = tenacity.wait_exponential(FIRST_WAIT_SECONDS) + tenacity.wait_random(0, FIRST_WAIT_SECONDS)

    def seconds_to_wait(state: Any) -> float:
        return max(backoff(state), _retry_after(state.outcome.exception()))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=seconds_to_wait,
        stop=tenacity.stop_after_attempt(_ATTEMPTS) | tenacity.stop_after_delay(_MOST_SECONDS),
        reraise=True,
    )
    try:
        return retrying(call)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{location} needs a package that is not installed: {error}") from error
    except Exception as error:  # each store's client has errors of its own
        message = f"{location} cannot be read ({cause(error)})."
        raise Unreachable(f"{redacted(message)} {_advice(error)}, then run this again.") from error


def is_absent(error: BaseException) -> bool:
    """Tell whether an error means that a file is not there. fsspec says so of a failed web request too."""
    if not isinstance(error, FileNotFoundError):
        return False
    if status(error):
        return status(error) == HTTPStatus.NOT_FOUND
    return all(isinstance(link, FileNotFoundError | LookupError | ValueError) for link in _chain(error))


def status(error: BaseException) -> int | None:
    """Return the HTTP status of the failure behind an error, wherever the store's client keeps it."""
    for link in _chain(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):  # botocore's
            code = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            code = getattr(response, "status_code", None) or getattr(link, "status", None)
        if isinstance(code, int) and code >= HTTPStatus.BAD_REQUEST:
            return code
    return None


def is_server_fault(code: int) -> bool:
    """Tell whether an HTTP status says that the server is busy or broken, and not the request."""
    return code in _BUSY or (code >= HTTPStatus.INTERNAL_SERVER_ERROR and code != HTTPStatus.NOT_IMPLEMENTED)


def cause(error: BaseException) -> str:
    """Say in a few words why a request failed."""
    if is_absent(error):
        return "it was not found"
    code = status(error)
    if code:
        return f"the server answers {code} {responses.get(code, '')}".strip()
    error = _unmasked(error)
    text = getattr(error, "strerror", None) or str(error)
    return text.partition("\n")[0] or type(error).__name__


def _advice(error: BaseException) -> str:
    if status(error) in DENIED or isinstance(error, PermissionError):
        return "Check the address, and that your credentials give access to it"
    if _may_pass(error):
        return "Check the address and the network, or wait for the server"
    return "Check the address and your credentials"


def _may_pass(error: BaseException) -> bool:
    code = status(error)
    if code:
        return is_server_fault(code)
    if is_absent(error) or not isinstance(error, Exception):
        return False
    return not isinstance(_unmasked(error), _LASTING_ERRORS)


def _retry_after(error: BaseException) -> float:
    """Return the seconds that a web server asks to be left alone for, or 0."""
    headers = getattr(_unmasked(error), "headers", None) or {}
    seconds = headers.get("Retry-After", "")
    return min(int(seconds), _LONGEST_RETRY_AFTER) if seconds.isdecimal() else 0


def _unmasked(error: BaseException) -> BaseException:
    """Return the failure that fsspec reported as a missing file, or else the error itself."""
    return (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


class RemoteFile(io.RawIOBase):
    """This class reads a remote file of `size` bytes, and lets no failure to fetch pass for a damaged file.

    `fetch(start, stop)` returns bytes from `start` on: at least one, and perhaps fewer or more than asked.
    FFmpeg and HDF5 may swallow an error in a read, so leaving the `with` block raises it again.
    """

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._fetch = fetch
        self._position = 0
        self._fetched = memoryview(b"")
        self._fetched_start = 0
        self._failure: Exception | None = None

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        failure = self._failure
        self.close()
        is_interrupted = error is not None and not isinstance(error, Exception)
        if failure and failure is not error and not is_interrupted:
            raise failure

    def close(self) -> None:
        # Its traceback may hold a handle of HDF5's to this file. That cycle would crash Python as it exits.
        self._failure = None
        super().close()

    def readinto(self, buffer: Any) -> int:
        if self._failure:  # PyAV would print a second error, so the file seems to end here
            return 0
        target = memoryview(buffer).cast("B")
        start = self._position
        stop = min(start + len(target), self._size)
        while self._position < stop:
            part = self._next_part(stop)
            filled = self._position - start
            target[filled : filled + len(part)] = part
            self._position += len(part)
        return self._position - start

    def _next_part(self, stop: int) -> memoryview:
        if not 0 <= self._position - self._fetched_start < len(self._fetched):
            try:
                self._fetched = memoryview(self._fetch(self._position, stop))
            except Exception as error:
                self._failure = error
                raise
            self._fetched_start = self._position
        return self._fetched[self._position - self._fetched_start : stop - self._fetched_start]

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        if origins[whence] + offset < 0:
            raise ValueError("Seek before start of file")
        self._position = origins[whence] + offset
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
