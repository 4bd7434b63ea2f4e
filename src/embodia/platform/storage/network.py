"""This module reports the failures of a remote source as such, so that none is taken for a damaged file.

A damaged recording is set aside for good, whereas a command that lost the network can simply run again.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from embodia.errors import InputError
from embodia.platform.redaction import redacted


@contextmanager
def reaching(location: str) -> Iterator[None]:
    """Turn any error in the block into an `InputError` which says that `location` cannot be read.

    Each store's client has errors of its own, and none of them means that a recording is damaged.
    """
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{location} needs a package that is not installed: {error}") from error
    except Exception as error:
        message = f"{location} cannot be read ({_cause(error)})."
        advice = "Check the address, the network and your credentials, then run this again."
        raise InputError(f"{redacted(message)} {advice}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "it was not found"
    first_line = str(error).partition("\n")[0]
    return first_line or type(error).__name__


class RemoteFile(io.RawIOBase):
    """This class wraps one of fsspec's open files, so that a read that fails raises `InputError`."""

    def __init__(self, file: Any, location: str) -> None:
        self._file = file
        self._location = location

    def readinto(self, buffer: Any) -> int:
        with reaching(self._location):
            data = self._file.read(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with reaching(self._location):
            return self._file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()
