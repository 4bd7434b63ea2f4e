"""This module puts what pydantic refuses into the words of someone who writes YAML."""

import re
from collections.abc import Sequence

from pydantic import ValidationError
from pydantic_core import ErrorDetails

type Keys = Sequence[str | int]  # the keys and list indices that lead to a nested value

_SECTION = "a section of `key: value` lines"
# This is what a user must give, by the type of pydantic's error. The braces take the error's context.
_WANTED = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "dict_type": _SECTION,
    "model_type": _SECTION,
    "finite_number": "a finite number",
    "float_parsing": "a number",
    "float_type": "a number",
    "int_from_float": "an integer",
    "int_parsing": "an integer",
    "int_type": "an integer",
    "greater_than": "a number greater than {gt}",
    "greater_than_equal": "a number of at least {ge}",
    "less_than": "a number less than {lt}",
    "less_than_equal": "a number of at most {le}",
    "multiple_of": "a multiple of {multiple_of}",
    "list_type": "a list in brackets",
    "tuple_type": "a list in brackets",
    "literal_error": "{expected}",
    "string_type": "a text",
    "string_too_short": "a text that is not empty",
    "string_too_long": "a text of at most {max_length} characters",
    "string_pattern_mismatch": "a text that matches {pattern}",
    "too_short": "at least {min_length} of them",
    "too_long": "at most {max_length} of them",
}
# Among the keys, pydantic names each alternative of a union that it tried, such as `dict[str,any]`.
_ALTERNATIVE = re.compile(r"(constrained-)?(str|int|float|bool)|[a-z-]+\[.*\]")
_KEY_MARK = "[key]"  # pydantic adds this to the keys if a mapping's key is wrong, and not its value


def first_mistake(error: ValidationError) -> tuple[Keys, str]:
    """Return the keys of the first value that pydantic refused, and the problem in a user's words."""
    details = error.errors()
    first = details[0]
    keys = _keys(first)
    if first["type"] == "unknown_key":  # `Schema` reports this for the section around the key
        return [*keys, first["ctx"]["key"]], first["msg"]
    if first["type"] == "boolean_for_number":
        return [*keys, *first["ctx"]["keys"]], first["msg"]
    if first["type"] == "missing":
        return keys, "this item is missing" if isinstance(keys[-1], int) else "this key is required"
    if first["type"] == "string_type" and isinstance(first["input"], int | float):
        return keys, "this must be text. Put it in quotes"
    if first["type"] not in _WANTED:
        return keys, first["msg"].removeprefix("Value error, ")
    alternatives = [one for one in details if _keys(one) == keys and one["type"] in _WANTED]
    wanted = dict.fromkeys(map(_wanted, alternatives))
    return keys, f"give {', or '.join(wanted)}"


def _wanted(details: ErrorDetails) -> str:
    context = details.get("ctx", {})
    bounds = {name: f"{value:.10g}" for name, value in context.items() if isinstance(value, float)}
    return _WANTED[details["type"]].format(**context | bounds)


def _keys(details: ErrorDetails) -> list[str | int]:
    return [key for key in details["loc"] if key != _KEY_MARK and not _ALTERNATIVE.fullmatch(str(key))]
