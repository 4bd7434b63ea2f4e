"""Tensors that are sharded by rows, in memory and in safetensors files."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from embodia.errors import InputError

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


def save_pieces(path: Path, pieces: Mapping[str, tuple[slice, Tensor]]) -> None:
    """Writes some rows of each tensor, so that TensorFiles can put the ranks' files together."""
    held = {name: piece.cpu().contiguous() for name, (_, piece) in pieces.items() if len(piece)}
    save_file(held, path, metadata={_FIRST_ROWS: json.dumps({name: pieces[name][0].start for name in held})})


@dataclass(frozen=True)
class _Piece:
    file: Any
    first_row: int
    shape: tuple[int, ...]


class TensorFiles:
    """The tensors in some safetensors files, each whole or in pieces. Only the rows asked for are read."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._pieces: dict[str, list[_Piece]] = defaultdict(list)
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} is missing or damaged ({error}). Copy it again.") from error
            first_rows = json.loads((file.metadata() or {}).get(_FIRST_ROWS, "{}"))
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                shape = tuple(file.get_slice(name).get_shape())
                self._pieces[name].append(_Piece(file, first_rows.get(name, 0), shape))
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
            piece.file.get_slice(name)[low - piece.first_row : high - piece.first_row]
            for piece in self._pieces[name]
            if (low := max(start, piece.first_row)) < (high := min(stop, piece.first_row + piece.shape[0]))
        ]
        if len(found) == 1:
            return found[0]
        return torch.cat(found) if found else torch.empty(0, *self.shape(name)[1:])
