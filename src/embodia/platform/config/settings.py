"""This module loads a pipeline, recipe, card or suite from a built-in name or a YAML file, with overrides.

Every mistake is reported with its place: a file and a line, or the override that caused it.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from embodia.errors import InputError, suggestion
from embodia.platform.config import yaml_text
from embodia.platform.config.dotted import flatten, is_within
from embodia.platform.config.mistakes import Keys, first_mistake

_FOLDERS = {"pipeline": "pipelines", "recipe": "configs", "card": "datasets", "suite": "eval"}


class LocatedOverrides(dict[str, Any]):
    """These overrides are dotted keys that one file sets on another, and each knows where it was written.

    `places` has the place of each key and of each section, and under "" that of the whole.
    """

    def __init__(self, values: Mapping[str, Any], places: Mapping[str, str]) -> None:
        super().__init__(values)
        self.places = dict(places)

    def place(self, key: str) -> str:
        """Return where a dotted key was written, or else where the nearest section around it was."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return self.places[key]


def builtins(kind: str) -> dict[str, Path]:
    """Return the built-in files of one kind by name. `kind` is "pipeline", "recipe", "card" or "suite"."""
    package = Path(__file__).parents[2]
    root = package / "builtin"
    if not root.is_dir():  # this is a checkout and not a wheel
        root = package.parents[1]
    return {path.stem: path for path in sorted((root / _FOLDERS[kind]).glob("*.yaml"))}


def locate(kind: str, name: str | Path) -> Path:
    """Return the file that a user means by `name`. A built-in name wins over a file that is called so."""
    known = builtins(kind)
    path = Path(name).expanduser()
    if str(name) in known:
        return known[str(name)]
    if path.is_file():
        return path
    looks_like_path = path.suffix or len(path.parts) > 1
    if looks_like_path:
        raise InputError(f"{path} is not a file. Give a {kind}'s YAML file, or one of: {', '.join(known)}.")
    raise InputError(
        f"There is no built-in {kind} '{name}', and no such file. {suggestion(str(name), known)}"
    )


def parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    """Turn the `key=value` words of --set into dotted keys and their values, which are parsed as YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {assignment} is not of the form key=value. An example: --set seed=1")
        try:
            yaml_text.check_characters(key.strip())
            value, _ = yaml_text.parse(text.strip())
        except yaml_text.Invalid as error:
            raise InputError(f"--set {assignment}: {error} Put a text in quotes.") from error
        overrides[key.strip()] = value
    return overrides


def load[T: BaseModel](
    kind: str, name: str | Path, schema: type[T], overrides: Mapping[str, Any] | None = None
) -> T:
    """Read the file that `name` stands for, apply the dotted keys of `overrides`, and validate the result."""
    path = locate(kind, name)
    values, tree = read(path)

    def origin(keys: Keys) -> str:
        if _is_overridden(keys, overrides or {}):
            return _place(overrides, keys) or f"{kind} {name}, as overridden"
        return f"{path}, line {line_of(tree, keys)}"

    return validate(values, overrides or {}, schema, origin)


def overridden[T: BaseModel](kind: str, loaded: T, overrides: Mapping[str, Any]) -> T:
    """Return a validated copy of loaded settings, with the dotted keys of `overrides` applied."""

    def origin(keys: Keys) -> str:
        return _place(overrides, keys) or f"The {kind}, as overridden"

    return validate(loaded.model_dump(mode="json"), overrides, type(loaded), origin)


def of_section[T: BaseModel](section: str, schema: type[T], overrides: Mapping[str, Any]) -> T:
    """Validate the keys of --set that lie under `section`, for settings that have no file."""
    own, _ = split_section(section, overrides)
    return validate({}, own, schema, lambda _: f"--set {section}")


def split_section(section: str, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separate overrides into those under `section`, which lose that prefix, and the rest."""
    prefix = f"{section}."
    within = flatten({key: value for key, value in overrides.items() if is_within(key, [section])})
    own = {key.removeprefix(prefix): value for key, value in within.items()}
    rest = {key: value for key, value in overrides.items() if not is_within(key, [section])}
    if isinstance(overrides, LocatedOverrides):
        own_places = {key: overrides.place(prefix + key) for key in ("", *own)}
        return LocatedOverrides(own, own_places), LocatedOverrides(rest, overrides.places)
    return own, rest


def validate[T: BaseModel](
    values: dict[str, Any], overrides: Mapping[str, Any], schema: type[T], origin: Callable[[Keys], str]
) -> T:
    """Apply `overrides` to `values` in place, and validate them. Raise `InputError` for the first mistake.

    `origin` says where the value under some keys was written, and the error's message starts with that.
    """
    for key, value in overrides.items():
        place = _place(overrides, [key])
        where = f"{place}: {key}" if place else f"--set {key}"
        assign(values, key, value, where)
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        keys, problem = first_mistake(error)
        parts = [origin(keys), _dotted(keys), problem]
        raise InputError(": ".join(filter(None, parts))) from error


def read(path: Path) -> tuple[dict[str, Any], yaml.Node]:
    """Return the mapping in a YAML file, and the tree in which `line_of` looks up lines."""
    try:
        with path.open("rb") as file:
            data = file.read(yaml_text.MAX_BYTES + 1)
        if len(data) > yaml_text.MAX_BYTES:
            raise InputError(
                f"{path} is over the limit of {yaml_text.MAX_BYTES / 1e6:g} MB for a YAML file. "
                "Check that it is the right file, and shorten it."
            )
        values, tree = yaml_text.parse(data)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except yaml_text.Invalid as error:
        raise InputError(f"{path}, line {error.line}: {error}") from error
    if not isinstance(values, dict) or tree is None:
        raise InputError(f"{path} must hold `key: value` lines.")
    return values, tree


def assign(values: Any, dotted: str, value: Any, where: str) -> None:
    """Set a dotted key in nested `values`, and create missing sections. An error starts with `where`.

    An item of a list goes by its `name`, as in `cameras.top.flip`.
    """
    *parents, last = dotted.split(".")
    section = values
    for parent in parents:
        if isinstance(section, list):
            section = _item_named(section, parent, where)
        else:
            if section.get(parent) is None:
                section[parent] = {}
            section = section[parent]
        if not isinstance(section, dict | list):
            raise InputError(f"{where}: '{parent}' has no keys of its own. Set it as a whole.")
    if isinstance(section, list):
        raise InputError(f"{where}: '{parents[-1]}' has no key '{last}'. Set it as a whole.")
    section[last] = value


def line_of(node: yaml.Node, keys: Keys) -> int:
    """Return the line, counted from 1, of the deepest of `keys` that the file holds."""
    line = node.start_mark.line
    for key in keys:
        if isinstance(node, yaml.MappingNode):
            for name, child in node.value:
                if name.value == key:
                    line = name.start_mark.line
                    node = child
                    break
        elif isinstance(node, yaml.SequenceNode) and isinstance(key, int) and key < len(node.value):
            node = node.value[key]
            line = node.start_mark.line
    return line + 1


def _dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _place(overrides: Mapping[str, Any] | None, keys: Keys) -> str | None:
    """Return where an override was written, or None for plain overrides, such as those of --set."""
    return overrides.place(_dotted(keys)) if isinstance(overrides, LocatedOverrides) else None


def _is_overridden(keys: Keys, overrides: Mapping[str, Any]) -> bool:
    """Tell whether an override sets this value, something inside it, or a section around it."""
    dotted = _dotted(keys)
    return any(f"{key}.".startswith(f"{dotted}.") or dotted.startswith(f"{key}.") for key in overrides)


def _item_named(items: list[Any], name: str, where: str) -> dict[str, Any]:
    by_name = {str(item["name"]): item for item in items if isinstance(item, dict) and "name" in item}
    if name not in by_name:
        raise InputError(f"{where}: nothing there is called '{name}'. {suggestion(name, by_name)}")
    return by_name[name]
