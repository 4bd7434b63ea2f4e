"""This module tells which of a source's ROS 1 files belong to one recording.

`rosbag record --split` numbers its files NAME_0.bag, NAME_1.bag and so on, and people number their episodes
in the same way. Only the times inside tell the two apart.
"""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from rosbags.rosbag1 import ReaderError
from rosbags.rosbag1.reader import Header, RecordType, read_uint32

from embodia.errors import StandIn
from embodia.platform.storage import Source

SUFFIXES = (".bag", ".bag.active")  # a file is active until its recorder has closed it

_MAGIC = b"#ROSBAG V2.0\n"
# With a prefix in place of a name, each file also gets the date at which it was opened.
_NUMBERED = re.compile(r"(?P<name>.*?)(\d{4}(-\d\d){5})?_(?P<number>0|[1-9]\d*)\.bag(\.active)?")
_BACKUP = re.compile(r"\.orig(?=\.(bag|active)$)")  # `rosbag reindex` and `rosbag compress` leave one behind
_LONGEST_PAUSE_NS = 0.25e9  # between two files of one recording. Starting a recorder takes longer


def recordings(source: Source, names: list[str]) -> Iterator[tuple[str, ...]]:
    """Yield the files of each recording among `names`, which are in natural order."""
    present = set(names)
    files: list[str] = []
    for name in names:
        if _BACKUP.search(name) and _BACKUP.sub("", name) in present:
            continue
        if files and not _continues(source, files[-1], name):
            yield tuple(files)
            files = []
        files.append(name)
    if files:
        yield tuple(files)


def _continues(source: Source, earlier: str, later: str) -> bool:
    """Tell whether a file has the next number, and starts just as the earlier one ends."""
    first = _NUMBERED.fullmatch(earlier)
    second = _NUMBERED.fullmatch(later)
    if not first or not second or first["name"] != second["name"]:
        return False
    if int(second["number"]) != int(first["number"]) + 1:
        return False
    try:
        with source.open(earlier, read_ahead=False) as file:
            end = max(chunk.get_time("end_time") for chunk in _chunk_headers(file))
        with source.open(later, read_ahead=False) as file:
            start = min(chunk.get_time("start_time") for chunk in _chunk_headers(file))
    except (ReaderError, StandIn, ValueError):
        return False  # opening the damaged file will name the cause
    return abs(start - end) < _LONGEST_PAUSE_NS


def _chunk_headers(file: BinaryIO) -> Iterator[Header]:
    """Yield the index's entry for each chunk. Opening the bag with rosbags would visit every chunk too."""
    file.seek(len(_MAGIC))
    bag_header = Header.read(file, RecordType.BAGHEADER)
    position = bag_header.get_uint64("index_pos")
    if not 0 < position < file.seek(0, io.SEEK_END):
        raise ReaderError("The bag has no index.")
    file.seek(position)
    index = io.BytesIO(file.read())
    for _ in range(bag_header.get_uint32("conn_count") + bag_header.get_uint32("chunk_count")):
        header = Header.read(index)
        index.seek(read_uint32(index), io.SEEK_CUR)
        if header.get_uint8("op") == RecordType.CHUNK_INFO:
            yield header
