"""TFRecord files of `tf.train.Example` messages, without TensorFlow."""

import io
import struct
from collections.abc import Iterator
from functools import cache
from typing import Any, BinaryIO

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode

_HEADER = struct.Struct("<QI")  # the payload's length, and a checksum of that
_FOOTER = struct.Struct("<I")  # a checksum of the payload


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _payload_length(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _checksum(header[:8]) else None


def record_offsets(file: BinaryIO, position: int = 0) -> Iterator[int]:
    """Where each record starts. A damaged one is listed too, so that reading it reports the damage."""
    size = file.seek(0, io.SEEK_END)
    while position < size:
        yield position
        file.seek(position)
        length = _payload_length(file.read(_HEADER.size))
        if length is None:
            return
        position += _HEADER.size + length + _FOOTER.size


def read_example(file: BinaryIO, offset: int) -> dict[str, Any]:
    """Each feature of one record, as a sequence of bytes, floats or integers."""
    size = file.seek(0, io.SEEK_END)
    file.seek(offset)
    length = _payload_length(file.read(_HEADER.size))
    if length is None:
        raise BadEpisode("the record's header is damaged, and the rest of the file with it. Copy it again.")
    limits.check_record("the record", length)
    if offset + _HEADER.size + length + _FOOTER.size > size:
        raise BadEpisode("the file is truncated inside this record. Copy it again.")
    payload = file.read(length)
    if _FOOTER.unpack(file.read(_FOOTER.size))[0] != _checksum(payload):
        raise BadEpisode("the record fails its checksum. Copy the file again.")
    try:
        entries = _example_class().FromString(payload).features.feature
    except DecodeError as error:
        raise BadEpisode("the record is not a tf.train.Example.") from error
    return {e.key: e.value.bytes.value or e.value.floats.value or e.value.integers.value for e in entries}


@cache
def _example_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    messages: dict[str, list[tuple[str, Any, Any]]] = {  # fields are numbered from 1, in this order
        "Bytes": [("value", many, field.TYPE_BYTES)],
        "Floats": [("value", many, field.TYPE_FLOAT)],
        "Integers": [("value", many, field.TYPE_INT64)],
        "Feature": [("bytes", one, "Bytes"), ("floats", one, "Floats"), ("integers", one, "Integers")],
        "Entry": [("key", one, field.TYPE_STRING), ("value", one, "Feature")],
        "Features": [("feature", many, "Entry")],
        "Example": [("features", one, "Features")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (field_name, label, kind) in enumerate(fields, start=1):
            typed: dict[str, Any] = {"type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=field_name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
