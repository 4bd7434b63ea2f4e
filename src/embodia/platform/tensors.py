"""This module handles tensors that are sharded by rows, both in memory and in safetensors files."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from embodia.arithmetic import ceil_div
from embodia.errors import InputError
from embodia.platform import torch_compat
from embodia.platform.storage import stand_ins
from embodia.platform.storage.files import is_remote, read_range

_FIRST_ROWS = "first_rows"  # this key of a file's metadata says where its piece of each tensor starts
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16}

# A reader returns some rows of the tensor that has a name.
type ReadRows = Callable[[str, slice], Tensor]


def local(tensor: Tensor) -> Tensor:
    """Return this rank's rows of a tensor, detached. They share the tensor's memory."""
    if isinstance(tensor, DTensor):
        return torch_compat.local_shard(tensor).detach()
    return tensor.detach()


def local_rows(tensor: Tensor) -> slice:
    """Return this rank's range of rows. FSDP2 cuts as `torch.chunk` does, so the last ranks may hold none."""
    if not isinstance(tensor, DTensor):
        return slice(0, len(tensor))
    mesh = tensor.device_mesh
    shard_dim = mesh.ndim - 1
    rows_per_rank = ceil_div(len(tensor), mesh.size(shard_dim))
    start = min(rows_per_rank * mesh.get_local_rank(shard_dim), len(tensor))
    return slice(start, start + len(local(tensor)))


@torch.no_grad()
def fill(module: nn.Module, device: torch.device, read: ReadRows) -> None:
    """Load a module's parameters onto `device`. If it is sharded, each rank reads only its own rows."""
    if next(module.parameters()).is_meta:
        module.to_empty(device=device)
    for name, parameter in module.named_parameters():
        local(parameter).copy_(read(name, local_rows(parameter)))


def gather_rows(rows: Tensor, like: Tensor) -> tuple[Tensor, int]:
    """Join the ranks' `rows`, which are sharded as `like` is. Also return how many ranks get the result."""
    if not isinstance(like, DTensor):
        return rows, 1
    sharded = DTensor.from_local(
        rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return sharded.full_tensor(), like.device_mesh.size()


def save_pieces(path: Path, pieces: Mapping[str, tuple[int, Tensor]]) -> None:
    """Write one rank's pieces of tensors, so that `TensorFiles` can join them with the other ranks'.

    A piece is a pair: the index of its first row in the whole tensor, and its rows.
    """
    tensors = {name: rows.contiguous() for name, (_, rows) in pieces.items() if len(rows)}
    first_rows = {name: first_row for name, (first_row, _) in pieces.items() if name in tensors and first_row}
    try:
        save_file(tensors, path, metadata={_FIRST_ROWS: json.dumps(first_rows)})
    except SafetensorError as error:
        # safetensors reports a system error, such as a full disk, only in the text of its own.
        os_error = re.search(r"os error (\d+)", str(error))
        if os_error:
            number = int(os_error[1])
            raise OSError(number, os.strerror(number)) from error
        raise


class _RemoteFile:
    """This class reads a safetensors file in an object store, and fetches only the rows asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        head = read_range(path, 0, stand_ins.HEAD_BYTES)
        stand_ins.refuse(str(path), head)
        header_length = int.from_bytes(head[:_LENGTH_BYTES], "little")
        self._data_start = _LENGTH_BYTES + header_length
        self._header = json.loads(read_range(path, _LENGTH_BYTES, self._data_start))
        self._metadata = self._header.pop("__metadata__", {})

    def metadata(self) -> dict[str, str]:
        """Return the metadata that the file was saved with."""
        return self._metadata

    def shapes(self) -> dict[str, list[int]]:
        """Return the shape of each tensor in the file."""
        return {name: entry["shape"] for name, entry in self._header.items()}

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        """Fetch the rows from `start` up to `stop` of one tensor in the file."""
        entry = self._header[name]
        first_byte, end_byte = entry["data_offsets"]
        row_count, *row_shape = entry["shape"]
        dtype = _DTYPES[entry["dtype"]]

        def offset_of(row: int) -> int:
            return self._data_start + first_byte + row * (end_byte - first_byte) // row_count

        data = bytearray(read_range(self._path, offset_of(start), offset_of(stop)))
        return torch.frombuffer(data, dtype=dtype).view(-1, *row_shape)


class _MappedFile:
    """This class reads a safetensors file on a disk through a memory map."""

    def __init__(self, path: Path) -> None:
        stand_ins.check_local(path)
        self._file = safe_open(path, "pt")

    def metadata(self) -> dict[str, str]:
        """Return the metadata that the file was saved with."""
        return self._file.metadata() or {}

    def shapes(self) -> dict[str, list[int]]:
        """Return the shape of each tensor in the file."""
        return {name: self._file.get_slice(name).get_shape() for name in self._file.keys()}  # noqa: SIM118

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        """Read the rows from `start` up to `stop` of one tensor in the file."""
        return self._file.get_slice(name)[start:stop]


@dataclass(frozen=True)
class _Piece:
    """A piece is the range of a tensor's rows that one file holds."""

    file: _RemoteFile | _MappedFile
    first_row: int
    shape: tuple[int, ...]

    @property
    def end_row(self) -> int:
        """The index in the whole tensor just past this piece's last row."""
        return self.first_row + self.shape[0]


class TensorFiles:
    """This class reads tensors from safetensors files, in which each is stored whole or in pieces.

    Only the rows that are asked for are read, so a rank never needs the memory for a whole tensor.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._pieces: dict[str, list[_Piece]] = defaultdict(list)
        for path in paths:
            try:
                file = _RemoteFile(path) if is_remote(path) else _MappedFile(path)
            except (FileNotFoundError, PermissionError, ValueError, SafetensorError) as error:
                raise InputError(f"{path} is missing or damaged ({error}). Copy it again.") from error
            first_rows = json.loads(file.metadata().get(_FIRST_ROWS, "{}"))
            for name, shape in file.shapes().items():
                self._pieces[name].append(_Piece(file, first_rows.get(name, 0), tuple(shape)))
        for pieces in self._pieces.values():
            pieces.sort(key=lambda piece: piece.first_row)

    @property
    def names(self) -> list[str]:
        """The names of all tensors in the files."""
        return list(self._pieces)

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of the whole tensor."""
        last = self._pieces[name][-1]
        return (last.end_row, *last.shape[1:])

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Read a range of a tensor's rows, by default all, onto the CPU in the stored dtype."""
        shape = self.shape(name)
        start, stop, _ = rows.indices(shape[0])
        parts = []
        for piece in self._pieces[name]:
            low = max(start, piece.first_row)
            high = min(stop, piece.end_row)
            if low < high:
                parts.append(piece.file.rows(name, low - piece.first_row, high - piece.first_row))
        if not parts:
            return torch.empty(0, *shape[1:])
        if len(parts) == 1:
            return parts[0]  # `cat` would copy it
        return torch.cat(parts)
