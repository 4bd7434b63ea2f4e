"""This module defines the base class of everything that users write as YAML, or that is stored as JSON."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, model_validator
from pydantic_core import PydanticCustomError

from embodia.errors import suggestion

_MAY_HOLD_BOOLEANS = (bool, dict, list, tuple)


def _booleans_taken_for_numbers(given: Any, validated: Any, *keys: str | int) -> Iterator[tuple[Any, ...]]:
    """Yield the keys at which pydantic took true or false for a number.

    Its strict mode would refuse these, but also 1e4 for a count and a list for a pair.
    """
    if isinstance(given, bool) and type(validated) in (int, float):
        yield keys
    elif isinstance(given, dict) and isinstance(validated, dict):
        for key, item in given.items():
            if key in validated and isinstance(item, _MAY_HOLD_BOOLEANS):
                yield from _booleans_taken_for_numbers(item, validated[key], *keys, key)
    elif isinstance(given, list | tuple) and isinstance(validated, list | tuple):
        for index, (item, validated_item) in enumerate(zip(given, validated, strict=False)):
            if isinstance(item, _MAY_HOLD_BOOLEANS):
                yield from _booleans_taken_for_numbers(item, validated_item, *keys, index)


class Schema(BaseModel):
    """A schema is a frozen pydantic model that refuses unknown keys, and true or false for a number."""

    # These are the optional keys of the class's first release. The list never grows: `stable_dump` leaves any
    # other key out while it holds its default, so that adding a key changes no stored hash. None keeps all.
    ALWAYS_STORED: ClassVar[tuple[str, ...] | None] = None

    # A schema also refuses infinities and NaN.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    context = {"key": str(key), "hint": suggestion(str(key), cls.model_fields)}
                    raise PydanticCustomError("unknown_key", "there is no such key. {hint}", context)
        return values

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_booleans_for_numbers(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        validated = validate(values)
        keys = next(_booleans_taken_for_numbers(values, vars(validated)), None)
        if keys is not None:
            raise PydanticCustomError(
                "boolean_for_number", "give a number, not true or false", {"keys": keys}
            )
        return validated
