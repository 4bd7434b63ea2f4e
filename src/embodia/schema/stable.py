"""This module dumps settings so that a key which a later release adds leaves the dump as it was.

Stored work is found again by its settings, or by a hash of them. If a new key appeared in that dump, every
stored run would refuse to resume, and every pipeline would start again.
"""

from collections.abc import Collection, Mapping
from typing import Any

from embodia.schema.base import Schema


def stable_dump(settings: Schema, *, exclude: Collection[str] = ()) -> dict[str, Any]:
    """Return the settings as JSON values, without `exclude` and the newer keys that hold their default."""
    return settings.model_dump(mode="json", exclude=_left_out(settings) | dict.fromkeys(exclude, True))


def stable_json(settings: Schema, *, exclude: Collection[str] = ()) -> str:
    """Return what `stable_dump` does, as JSON text."""
    return settings.model_dump_json(exclude=_left_out(settings) | dict.fromkeys(exclude, True))


def keys_at_default(settings: Schema) -> list[str]:
    """Return the keys of `settings` that hold their default."""
    return [
        key
        for key, field in type(settings).model_fields.items()
        if not field.is_required() and getattr(settings, key) == field.get_default(call_default_factory=True)
    ]


def _left_out(value: Any) -> dict[Any, Any]:
    """Return the keys to leave out of `value`, nested as pydantic's `exclude` takes them."""
    if isinstance(value, Schema | Mapping):
        children: dict[Any, Any] = dict(value)
    elif isinstance(value, list | tuple):
        children = dict(enumerate(value))
    else:
        return {}
    nested = {key: _left_out(child) for key, child in children.items()}
    left_out: dict[Any, Any] = {key: inner for key, inner in nested.items() if inner}
    if isinstance(value, Schema) and value.ALWAYS_STORED is not None:
        left_out |= {key: True for key in keys_at_default(value) if key not in value.ALWAYS_STORED}
    return left_out
