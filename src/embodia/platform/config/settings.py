"""Loads a pipeline, recipe, card or suite from a built-in name or a YAML file, with overrides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from embodia.errors import InputError, suggestion
from embodia.platform.config import yaml_text

type Keys = Sequence[str | int]

_FOLDERS = {"pipeline": "pipelines", "recipe": "configs", "card": "datasets", "suite": "eval"}


class Placed(dict[str, Any]):
    """Dotted keys that one file sets on another. A mistake in them is told with the place of its key."""

    def __init__(self, values: Mapping[str, Any], places: Mapping[str, str]) -> None:
        super().__init__(values)
        self.places = dict(places)  # of the keys, of their sections, and under "" of the whole

    def place(self, key: str) -> str:
        return self.places[key] if key in self.places or not key else self.place(key.rpartition(".")[0])


def builtins(kind: str) -> dict[str, Path]:
    package = Path(__file__).parents[2]
    root = package / "builtin" if (package / "builtin").is_dir() else package.parents[1]  # wheel or checkout
    return {path.stem: path for path in sorted((root / _FOLDERS[kind]).glob("*.yaml"))}


def locate(kind: str, name: str | Path) -> Path:
    known, path = builtins(kind), Path(name).expanduser()
    if str(name) in known:
        return known[str(name)]
    if path.is_file():
        return path
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"{path} is not a file. Give a {kind}'s YAML file, or one of: {', '.join(known)}.")
    raise InputError(
        f"There is no built-in {kind} '{name}', and no such file. {suggestion(str(name), known)}"
    )


def parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    """Turns the `key=value` words of --set into dotted keys and their values."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {assignment} is not of the form key=value. An example: --set seed=1")
        try:
            overrides[key.strip()] = yaml_text.parse(text)[0]
        except yaml_text.Invalid as error:
            raise InputError(f"--set {assignment}: the value is not valid YAML. Put it in quotes.") from error
    return overrides


def load[T: BaseModel](
    kind: str, name: str | Path, schema: type[T], overrides: Mapping[str, Any] | None = None
) -> T:
    path = locate(kind, name)
    values, tree = read(path)

    def origin(keys: Keys) -> str:
        dotted = ".".join(map(str, keys))
        if any(f"{key}.".startswith(f"{dotted}.") or dotted.startswith(f"{key}.") for key in overrides or {}):
            return _place(overrides, keys) or f"{kind} {name}, as overridden"
        return f"{path}, line {line_of(tree, keys)}"

    return checked(values, overrides or {}, schema, origin)


def overridden[T: BaseModel](kind: str, loaded: T, overrides: Mapping[str, Any]) -> T:
    values = loaded.model_dump(mode="json")
    return checked(
        values, overrides, type(loaded), lambda keys: _place(overrides, keys) or f"The {kind}, as overridden"
    )


def _place(overrides: Mapping[str, Any] | None, keys: Keys) -> str | None:
    return overrides.place(".".join(map(str, keys))) if isinstance(overrides, Placed) else None


def checked[T: BaseModel](
    values: dict[str, Any], overrides: Mapping[str, Any], schema: type[T], origin: Callable[[Keys], str]
) -> T:
    for key, value in overrides.items():
        place = _place(overrides, [key])
        assign(values, key, value, f"{place}: {key}" if place else f"--set {key}")
    try:
        loaded = schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        keys = [*first["loc"], *([first["ctx"]["key"]] if first["type"] == "unknown_key" else [])]
        problem = "this key is required" if first["type"] == "missing" else first["msg"]
        if first["type"] == "string_type" and isinstance(first["input"], int | float):
            problem = "this must be text. Put it in quotes"
        parts = [origin(keys), ".".join(map(str, keys)), problem.removeprefix("Value error, ")]
        raise InputError(": ".join(filter(None, parts))) from error
    for keys in _switches_for_numbers(values, loaded.model_dump()):
        raise InputError(f"{origin(keys)}: {'.'.join(map(str, keys))}: give a number, not true or false")
    return loaded


def _switches_for_numbers(given: Any, taken: Any, *keys: str | int) -> Iterator[list[str | int]]:
    """pydantic takes true for 1. Its strict mode would also refuse 1e4 for a count, and a list for a pair."""
    if isinstance(given, bool) and type(taken) in (int, float):
        yield list(keys)
    elif isinstance(given, dict) and isinstance(taken, dict):
        for key in (key for key in given if key in taken):
            yield from _switches_for_numbers(given[key], taken[key], *keys, key)
    elif isinstance(given, list) and isinstance(taken, list | tuple):
        for number, pair in enumerate(zip(given, taken, strict=False)):
            yield from _switches_for_numbers(*pair, *keys, number)


def read(path: Path) -> tuple[dict[str, Any], yaml.Node]:
    try:
        values, tree = yaml_text.parse(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except yaml_text.Invalid as error:
        raise InputError(f"{path}, line {error.line}: {error}") from error
    if not isinstance(values, dict) or tree is None:
        raise InputError(f"{path} must hold `key: value` lines.")
    return values, tree


def assign(values: Any, dotted: str, value: Any, where: str) -> None:
    """An item of a list goes by its name, as in `cameras.top.flip`."""
    *parents, last = dotted.split(".")
    for parent in parents:
        if isinstance(values, list):
            named = {str(item["name"]): item for item in values if isinstance(item, dict) and "name" in item}
            if parent not in named:
                hint = suggestion(parent, named)
                raise InputError(f"{where}: nothing there is called '{parent}'. {hint}")
            values = named[parent]
        else:
            if values.get(parent) is None:
                values[parent] = {}
            values = values[parent]
        if not isinstance(values, dict | list):
            raise InputError(f"{where}: '{parent}' has no keys of its own. Set it as a whole.")
    if isinstance(values, list):
        raise InputError(f"{where}: '{parents[-1]}' has no key '{last}'. Set it as a whole.")
    values[last] = value


def line_of(node: yaml.Node, keys: Keys) -> int:
    """The line of the deepest of `keys` that the file holds."""
    line = node.start_mark.line
    for key in keys:
        if isinstance(node, yaml.MappingNode):
            for name, child in node.value:
                if name.value == key:
                    line, node = name.start_mark.line, child
                    break
        elif isinstance(node, yaml.SequenceNode) and isinstance(key, int) and key < len(node.value):
            node = node.value[key]
            line = node.start_mark.line
    return line + 1
