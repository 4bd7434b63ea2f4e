"""This module turns a matrix that comes row by row into its columns, without holding it in memory."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import IO

import numpy as np

from embodia.platform.storage import mapped

_FEWEST_BYTES_SPILLED = 2**14


def by_column(blocks: Iterable[np.ndarray], dtype: type | None = None) -> Iterator[np.ndarray]:
    """Yield the columns of blocks of [rows, columns], in `dtype` or else in their own.

    Each column overwrites the one before. Large blocks wait in a temporary file, as far as the disk has
    room for them.
    """
    with ExitStack() as stack:
        file = None
        with suppress(OSError):
            mapped.folder().mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(tempfile.TemporaryFile(dir=mapped.folder(), buffering=0))
        pieces = [_Piece(block, file) for block in blocks]
        column = np.empty(sum(piece.rows for piece in pieces), dtype or pieces[0].dtype)
        for index in range(pieces[0].width):
            start = 0
            for piece in pieces:
                column[start : start + piece.rows] = piece.column(index)
                start += piece.rows
            yield column


class _Piece:
    """A piece keeps one block, column after column, at the end of `file` or else in memory."""

    def __init__(self, block: np.ndarray, file: IO[bytes] | None) -> None:
        self.rows, self.width = block.shape
        self.dtype = block.dtype
        self._file = file
        transposed = np.ascontiguousarray(block.T)
        self._held: np.ndarray | None = transposed
        if file and transposed.nbytes >= _FEWEST_BYTES_SPILLED:
            with suppress(OSError):
                self._offset = file.tell()
                if file.write(transposed.data) == transposed.nbytes:
                    self._held = None

    def column(self, index: int) -> np.ndarray:
        if self._held is not None:
            return self._held[index]
        assert self._file
        size = self.rows * self.dtype.itemsize
        self._file.seek(self._offset + index * size)
        return np.frombuffer(self._file.read(size), self.dtype)
