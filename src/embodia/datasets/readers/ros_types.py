"""This module finds out how to decode a bag's messages.

A bag's own definitions come first. Without them, it uses the .msg files in the source and ROS's own types.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import PurePosixPath
from typing import Any

from rosbags.interfaces import Connection, MessageDefinitionFormat
from rosbags.typesys import Stores, TypesysError, get_types_from_idl, get_types_from_msg, get_typestore

from embodia.datasets import plain_text
from embodia.errors import InputError
from embodia.platform.storage import Source

_IDL_FILE_SEPARATOR = "=" * 80 + "\n"

# These camera types are common, and are no part of ROS itself.
_VIDEO_TYPES = (
    (
        "foxglove_msgs/msg/CompressedVideo",
        "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format",
    ),
    (
        "ffmpeg_image_transport_msgs/msg/FFMPEGPacket",
        "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\n"
        "bool is_bigendian\nuint8[] data",
    ),
)

type Definitions = tuple[tuple[str, str], ...]  # each type's name, and the text of its .msg file


def definition_files(source: Source) -> list[str]:
    """Return the source's message definitions, which lie at <package>/msg/<Type>.msg."""
    return [name for name in source.ending(".msg") if PurePosixPath(name).parent.name == "msg"]


def read_definitions(source: Source, names: list[str]) -> Definitions:
    """Read .msg files, and refuse any that cannot be parsed."""
    definitions = []
    for name in names:
        path_parts = source.locate(name).removesuffix(".msg").split("/")
        type_name = "/".join(path_parts[-3:])  # <package>/msg/<Type>
        text = plain_text.decode(source.read(name), name, errors="replace")
        try:
            _parse_msg(type_name, text)
        except TypesysError as error:
            raise InputError(f"{source.locate(name)} is not a ROS message definition. Mend it.") from error
        definitions.append((type_name, text))
    return tuple(definitions)


def decoder(connection: Connection, definitions: Definitions, is_ros1: bool) -> Callable[[bytes], Any] | None:
    """Return a function that decodes a connection's messages, or None if their type is unknown.

    Each type is looked up by itself, so that a definition which cannot be read costs only its own topics.
    """
    type_name = connection.msgtype
    in_bag = connection.msgdef
    store = None
    if in_bag.format != MessageDefinitionFormat.NONE and in_bag.data:
        store = _store_from_bag(type_name, in_bag.data, in_bag.format == MessageDefinitionFormat.IDL)
    if store is None:
        store = _fallback_store(definitions, is_ros1)
    try:
        store.get_msgdef(type_name)  # fails if a type within it is unknown
    except (KeyError, TypesysError, RecursionError):
        return None
    return partial(store.deserialize_ros1 if is_ros1 else store.deserialize_cdr, typename=type_name)


@lru_cache(maxsize=1024)
def _parse_msg(type_name: str, text: str) -> Any:
    return get_types_from_msg(text.replace("\r\n", "\n") + "\n", type_name)


def _parse_idl(text: str) -> Any:
    """Parse one IDL file, or several that each follow a separator and a line with their name."""
    sections = text.split(_IDL_FILE_SEPARATOR)[1:]
    files = [section.partition("\n")[2] for section in sections] or [text]
    types: dict[str, Any] = {}
    for file in files:
        types |= get_types_from_idl(file)
    return types


@lru_cache(maxsize=256)
def _store_from_bag(type_name: str, text: str, is_idl: bool) -> Any:
    """Return a type store of the definition that a bag holds, or None if that cannot be parsed."""
    try:
        return _new_store(_parse_idl(text) if is_idl else _parse_msg(type_name, text))
    except TypesysError:
        return None


@lru_cache(maxsize=2)
def _fallback_store(definitions: Definitions, is_ros1: bool) -> Any:
    """Return a type store of ROS's latest types and the source's, which win where both have a name."""
    types = dict(get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.LATEST).fielddefs)
    for type_name, text in _VIDEO_TYPES + definitions:
        types |= _parse_msg(type_name, text)
    return _new_store(types)


def _new_store(types: Any) -> Any:
    store = get_typestore(Stores.EMPTY)
    store.register(types)
    return store
