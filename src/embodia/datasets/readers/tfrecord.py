"""This module reads TFRecord files of `tf.train.Example` messages, without TensorFlow."""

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

# A record is a header, a payload and a footer.
_HEADER = struct.Struct("<QI")  # the payload's length, and a checksum of that length
_LENGTH_BYTES = 8
_FOOTER = struct.Struct("<I")  # a checksum of the payload
_CRC_MASK_DELTA = 0xA282EAD8


def record_offsets(file: BinaryIO, position: int = 0) -> Iterator[int]:
    """Yield the byte offset of each record, from the one at `position` on.

    A record with a damaged header is listed too, as the last, so that reading it reports the damage.
    """
    file_size = file.seek(0, io.SEEK_END)
    while position < file_size:
        yield position
        file.seek(position)
        length = _payload_length(file.read(_HEADER.size))
        if length is None:
            return
        position += _HEADER.size + length + _FOOTER.size


def read_example(file: BinaryIO, offset: int) -> dict[str, Any]:
    """Return each feature of the record at `offset`, as a sequence of byte strings, floats or integers."""
    payload = _read_payload(file, offset)
    try:
        entries = _example_class().FromString(payload).features.feature
    except DecodeError as error:
        raise BadEpisode("the record is not a tf.train.Example.") from error
    return {entry.key: _values(entry.value) for entry in entries}


def _values(feature: Any) -> Any:
    """Return whichever of a feature's three lists is filled."""
    return feature.bytes.value or feature.floats.value or feature.integers.value


def _read_payload(file: BinaryIO, offset: int) -> bytes:
    file_size = file.seek(0, io.SEEK_END)
    file.seek(offset)
    length = _payload_length(file.read(_HEADER.size))
    if length is None:
        raise BadEpisode("the record's header is damaged, and the rest of the file with it. Copy it again.")
    limits.check_record("the record", length)
    if offset + _HEADER.size + length + _FOOTER.size > file_size:
        raise BadEpisode("the file is truncated inside this record. Copy it again.")
    payload = file.read(length)
    [checksum] = _FOOTER.unpack(file.read(_FOOTER.size))
    if checksum != _masked_crc(payload):
        raise BadEpisode("the record fails its checksum. Copy the file again.")
    return payload


def _payload_length(header: bytes) -> int | None:
    """Return the length that a header gives, or None if the header is cut short or fails its checksum."""
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _masked_crc(header[:_LENGTH_BYTES]) else None


def _masked_crc(data: bytes) -> int:
    """Return TFRecord's checksum: the CRC-32C, rotated right by 15 bits, plus a constant."""
    crc = google_crc32c.value(data)
    rotated = crc >> 15 | crc << 17
    return (rotated + _CRC_MASK_DELTA) & 0xFFFFFFFF


@cache
def _example_class() -> Any:
    """Build a protobuf class with the wire format of `tf.train.Example`."""
    field = descriptor_pb2.FieldDescriptorProto
    single = field.LABEL_OPTIONAL
    repeated = field.LABEL_REPEATED
    # Each message lists its fields' names, labels and types. They are numbered from 1, in this order.
    messages: dict[str, list[tuple[str, Any, Any]]] = {
        "Bytes": [("value", repeated, field.TYPE_BYTES)],
        "Floats": [("value", repeated, field.TYPE_FLOAT)],
        "Integers": [("value", repeated, field.TYPE_INT64)],
        "Feature": [
            ("bytes", single, "Bytes"),
            ("floats", single, "Floats"),
            ("integers", single, "Integers"),
        ],
        "Entry": [("key", single, field.TYPE_STRING), ("value", single, "Feature")],
        "Features": [("feature", repeated, "Entry")],
        "Example": [("features", single, "Features")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, (field_name, label, field_type) in enumerate(fields, start=1):
            if isinstance(field_type, str):
                message.field.add(name=field_name, number=number, label=label, type_name=f".{field_type}")
            else:
                message.field.add(name=field_name, number=number, label=label, type=field_type)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
