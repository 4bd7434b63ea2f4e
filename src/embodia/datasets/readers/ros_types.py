"""Finds how to decode a bag's messages: by its own definitions, or else by the team's and ROS's."""

import contextlib
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import PurePosixPath
from typing import Any

from rosbags.interfaces import Connection, MessageDefinitionFormat
from rosbags.typesys import Stores, TypesysError, get_types_from_idl, get_types_from_msg, get_typestore

from embodia.errors import InputError
from embodia.platform.storage import Source

_BETWEEN_IDL_FILES = "=" * 80 + "\n"

type Definitions = tuple[tuple[str, str], ...]  # each type's name and text


def team_files(source: Source) -> list[str]:
    return [name for name in source.ending(".msg") if PurePosixPath(name).parent.name == "msg"]


def team_definitions(source: Source, names: list[str]) -> Definitions:
    found = []
    for name in names:
        kind = "/".join(source.locate(name).removesuffix(".msg").split("/")[-3:])
        found.append((kind, source.read(name).decode("utf-8-sig", errors="replace")))
        try:
            _parse(*found[-1])
        except TypesysError as error:
            raise InputError(f"{source.locate(name)} is not a ROS message definition. Mend it.") from error
    return tuple(found)


def decoder(connection: Connection, team: Definitions) -> Callable[[bytes], Any] | None:
    """Type by type, so that a definition which cannot be read costs only its own topics."""
    kind, definition = connection.msgtype, connection.msgdef
    store = None
    if definition.format != MessageDefinitionFormat.NONE and definition.data:
        store = _own_store(kind, definition.data, definition.format == MessageDefinitionFormat.IDL)
    store = store or _usual_store(team)
    with contextlib.suppress(KeyError, TypesysError):
        store.get_msgdef(kind)  # fails if a type within it is unknown
        return partial(store.deserialize_cdr, typename=kind)
    return None


@lru_cache(maxsize=1024)
def _parse(kind: str, text: str) -> Any:
    return get_types_from_msg(text.replace("\r\n", "\n") + "\n", kind)


@lru_cache(maxsize=256)
def _own_store(kind: str, text: str, is_idl: bool) -> Any:
    try:
        if not is_idl:
            return _store(_parse(kind, text))
        files = [file.partition("\n")[2] for file in text.split(_BETWEEN_IDL_FILES)[1:]] or [text]
        return _store({name: fields for file in files for name, fields in get_types_from_idl(file).items()})
    except TypesysError:
        return None


@lru_cache(maxsize=1)
def _usual_store(team: Definitions) -> Any:
    own = {name: fields for definition in team for name, fields in _parse(*definition).items()}
    return _store(get_typestore(Stores.LATEST).fielddefs | own)


def _store(types: Any) -> Any:
    store = get_typestore(Stores.EMPTY)
    store.register(types)
    return store
