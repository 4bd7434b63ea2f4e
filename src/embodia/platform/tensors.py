"""Tensors that are sharded by rows, in memory and in safetensors files."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from embodia.errors import InputError
from embodia.platform.storage.files import is_remote, read_range

_FIRST_ROWS = "first_rows"  # in a file's metadata: where its piece of each tensor starts


def local(tensor: Tensor) -> Tensor:
    """This rank's rows. They share the tensor's memory."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def local_rows(tensor: Tensor) -> slice:
    """Which rows this rank holds. FSDP2 cuts as `torch.chunk` does, so the last ranks may hold none."""
    if not isinstance(tensor, DTensor):
        return slice(0, len(tensor))
    mesh = tensor.device_mesh
    share = -(-len(tensor) // mesh.size(mesh.ndim - 1))
    start = min(share * mesh.get_local_rank(mesh.ndim - 1), len(tensor))
    return slice(start, start + len(local(tensor)))


def save_pieces(path: Path, pieces: Mapping[str, tuple[int, Tensor]]) -> None:
    """Writes each tensor's rows from a first one on, so that TensorFiles can join the ranks' files."""
    held = {name: rows.contiguous() for name, (_, rows) in pieces.items() if len(rows)}
    first_rows = {name: pieces[name][0] for name in held if pieces[name][0]}
    try:
        save_file(held, path, metadata={_FIRST_ROWS: json.dumps(first_rows)})
    except SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
        raise


class _StoredFile:
    """A safetensors file in an object store. Only what is read is fetched."""

    def __init__(self, path: Path) -> None:
        self._read = partial(read_range, path)
        self._start = 8 + int.from_bytes(self._read(0, 8), "little")
        self._header = json.loads(self._read(8, self._start))
        self._metadata = self._header.pop("__metadata__", {})

    def metadata(self) -> dict[str, str]:
        return self._metadata

    def shapes(self) -> dict[str, list[int]]:
        return {name: about["shape"] for name, about in self._header.items()}

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        about = self._header[name]
        (first, last), (count, *row) = about["data_offsets"], about["shape"]
        begin, end = (self._start + first + n * (last - first) // count for n in (start, stop))
        dtype = {"F32": torch.float32, "BF16": torch.bfloat16}[about["dtype"]]
        return torch.frombuffer(bytearray(self._read(begin, end)), dtype=dtype).view(-1, *row)


class _MappedFile:
    def __init__(self, path: Path) -> None:
        self._file = safe_open(path, "pt")

    def metadata(self) -> dict[str, str]:
        return self._file.metadata() or {}

    def shapes(self) -> dict[str, list[int]]:
        return {name: self._file.get_slice(name).get_shape() for name in self._file.keys()}  # noqa: SIM118

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        return self._file.get_slice(name)[start:stop]


@dataclass(frozen=True)
class _Piece:
    file: _StoredFile | _MappedFile
    first_row: int
    shape: tuple[int, ...]


class TensorFiles:
    """The tensors in some safetensors files, each whole or in pieces. Only the rows asked for are read."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._pieces: dict[str, list[_Piece]] = defaultdict(list)
        for path in paths:
            try:
                file = _StoredFile(path) if is_remote(path) else _MappedFile(path)
            except (FileNotFoundError, PermissionError, ValueError, SafetensorError) as error:
                raise InputError(f"{path} is missing or damaged ({error}). Copy it again.") from error
            first_rows = json.loads(file.metadata().get(_FIRST_ROWS, "{}"))
            for name, shape in file.shapes().items():
                self._pieces[name].append(_Piece(file, first_rows.get(name, 0), tuple(shape)))
        for pieces in self._pieces.values():
            pieces.sort(key=lambda piece: piece.first_row)

    @property
    def names(self) -> list[str]:
        return list(self._pieces)

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def shape(self, name: str) -> tuple[int, ...]:
        last = self._pieces[name][-1]
        return (last.first_row + last.shape[0], *last.shape[1:])

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        start, stop, _ = rows.indices(self.shape(name)[0])
        found = [
            piece.file.rows(name, low - piece.first_row, high - piece.first_row)
            for piece in self._pieces[name]
            if (low := max(start, piece.first_row)) < (high := min(stop, piece.first_row + piece.shape[0]))
        ]
        if len(found) == 1:
            return found[0]
        return torch.cat(found) if found else torch.empty(0, *self.shape(name)[1:])
