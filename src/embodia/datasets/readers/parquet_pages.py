"""Reads a Parquet column of files value by value.

Arrow holds a whole page three times over, and writers put up to 1,024 pictures in one. Here a page goes
through a scratch file. Only the usual form is read: byte arrays, plain or in a dictionary, with Snappy.
"""

import io
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice, repeat
from typing import IO, Any

import pyarrow.parquet as pq

_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN = 0
_ENCODINGS = {"PLAIN", "RLE", "RLE_DICTIONARY", "PLAIN_DICTIONARY"}
_PIECE = 1 << 16


def can_read(file: pq.ParquetFile, group: int, column: int) -> bool:
    chunk, schema = file.metadata.row_group(group).column(column), file.schema.column(column)
    usual = chunk.compression in ("SNAPPY", "UNCOMPRESSED") and set(chunk.encodings) <= _ENCODINGS
    return usual and schema.physical_type == "BYTE_ARRAY" and not schema.max_repetition_level


def values(stream: IO[bytes], file: pq.ParquetFile, group: int, column: int) -> Iterator[bytes | None]:
    """It moves in `stream`, which must be its own."""
    chunk, present = (
        file.metadata.row_group(group).column(column),
        file.schema.column(column).max_definition_level,
    )
    stream.seek(chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset)
    left, starts = chunk.num_values, []
    with ExitStack() as stack:
        dictionary, page = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
        while left > 0:
            header = _struct(stream)
            kind, size, packed = header[1], header[3], chunk.compression == "SNAPPY"
            if kind == _DICTIONARY_PAGE:
                _spool(stream, size, packed, dictionary)
                for _ in range(header[7][1]):
                    starts.append(dictionary.tell())
                    dictionary.seek(_integer(dictionary, 4), io.SEEK_CUR)
                continue
            if kind == _DATA_PAGE:
                count, encoding = header[5][1], header[5][2]
                _spool(stream, size, packed, page)
                levels = _take(page, _integer(page, 4)) if present else b""
            elif kind == _DATA_PAGE_V2:
                count, encoding, levels = header[8][1], header[8][4], _take(stream, header[8][5])
                _spool(stream, size - len(levels), packed and header[8].get(7, True), page)
            else:
                raise ValueError(f"a page is of the unknown type {kind}")
            depths = _runs(io.BytesIO(levels), present.bit_length()) if present else repeat(0)
            indexes = None if encoding == _PLAIN else _runs(page, _integer(page, 1))
            for depth in islice(depths, count):
                if depth == present and indexes:
                    dictionary.seek(starts[next(indexes)])
                holder = dictionary if indexes else page
                yield _take(holder, _integer(holder, 4)) if depth == present else None
            left -= count


def _take(stream: IO[bytes], size: int) -> bytes:
    if len(data := stream.read(size)) != size:
        raise ValueError("a page ends early")
    return data


def _integer(stream: IO[bytes], size: int) -> int:
    return int.from_bytes(_take(stream, size), "little")


def _varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        value |= ((byte := _integer(stream, 1)) & 127) << shift
        if byte < 128:
            break
    return value


def _struct(stream: IO[bytes]) -> dict[int, Any]:
    """Fields by number, from Thrift's compact form, of the types that a page's header has."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := _integer(stream, 1):
        number, kind = number + (byte >> 4) if byte >> 4 else _varint(stream) >> 1, byte & 15
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind in (4, 5, 6):
            fields[number] = _varint(stream) >> 1
        elif kind == 8:
            stream.seek(_varint(stream), io.SEEK_CUR)
        elif kind == 12:
            fields[number] = _struct(stream)
        else:
            raise ValueError("a page's header is damaged")
    return fields


def _runs(stream: IO[bytes], bits: int) -> Iterator[int]:
    """Numbers that are stored as repeats, or packed in eights."""
    while True:
        count, is_packed = divmod(_varint(stream), 2)
        if not is_packed:
            yield from repeat(_integer(stream, (bits + 7) // 8), count)
        for _ in range(count * is_packed):
            eight = int.from_bytes(stream.read(bits), "little")
            yield from (eight >> (bits * i) & (1 << bits) - 1 for i in range(8))


def _spool(stream: IO[bytes], size: int, packed: bool, page: IO[bytes]) -> None:
    """Fills `page` with the next `size` bytes, unpacked, and rewinds it."""
    end = stream.tell() + size
    page.seek(0)
    page.truncate()
    if packed:
        _unsnap(stream, page)
    else:
        for start in range(0, size, _PIECE):
            page.write(_take(stream, min(_PIECE, size - start)))
    stream.seek(end)
    page.seek(0)


def _unsnap(stream: IO[bytes], page: IO[bytes]) -> None:
    """Snappy's libraries unpack only whole buffers. A copy reaches back less than a piece."""
    left, recent = _varint(stream), bytearray()
    while left > 0:
        size, kind = divmod(_integer(stream, 1), 4)
        if kind == 0:
            size = (size if size < 60 else _integer(stream, size - 59)) + 1
            recent += _take(stream, size)
        else:
            back = (size >> 3) << 8 | _integer(stream, 1) if kind == 1 else _integer(stream, 2 * kind - 2)
            size = (size & 7) + 4 if kind == 1 else size + 1
            if not 0 < back <= len(recent):
                raise ValueError("a page is damaged")
            recent += (recent[-back : len(recent) - back + size] * -(-size // back))[:size]
        left -= size
        if len(recent) > 4 * _PIECE:
            page.write(recent[:-_PIECE])
            del recent[:-_PIECE]
    page.write(recent)
