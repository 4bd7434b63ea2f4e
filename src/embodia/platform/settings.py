"""Loads a pipeline, recipe, card or suite from a built-in name or a YAML file, with overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from embodia.errors import InputError, suggestion

_FOLDERS = {"pipeline": "pipelines", "recipe": "configs", "card": "datasets", "suite": "eval"}


def builtins(kind: str) -> dict[str, Path]:
    package = Path(__file__).parents[1]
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
            overrides[key.strip()] = yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise InputError(f"--set {assignment}: the value is not valid YAML. Put it in quotes.") from error
    return overrides


def load[T: BaseModel](
    kind: str, name: str | Path, schema: type[T], overrides: Mapping[str, Any] | None = None
) -> T:
    path = locate(kind, name)
    values, tree = _read(path)
    for key, value in (overrides or {}).items():
        _assign(values, key, value)
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        keys = [*first["loc"], *([first["ctx"]["key"]] if first["type"] == "unknown_key" else [])]
        dotted = ".".join(map(str, keys))
        if any(f"{key}.".startswith(f"{dotted}.") or dotted.startswith(f"{key}.") for key in overrides or {}):
            origin = f"{kind} {name}, as overridden"
        else:
            origin = f"{path}, line {_line(tree, keys)}"
        problem = "this key is required" if first["type"] == "missing" else first["msg"]
        problem = problem.removeprefix("Value error, ")
        raise InputError(": ".join(filter(None, [origin, dotted, problem]))) from error


def _read(path: Path) -> tuple[dict[str, Any], yaml.Node]:
    try:
        text = path.read_bytes()
        values, tree = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: this is not valid YAML ({error.problem}).") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not text that YAML can read. Save it as UTF-8.") from error
    if not isinstance(values, dict) or tree is None:
        raise InputError(f"{path} must hold `key: value` lines.")
    _refuse_repeated_keys(path, tree, set())
    return values, tree


def _refuse_repeated_keys(path: Path, node: yaml.Node, visited: set[int]) -> None:
    """YAML's loader would silently keep the last."""
    if id(node) in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(id(node))
    children, keys = node.value, []
    if isinstance(node, yaml.MappingNode):
        keys, children = [key for key, _ in node.value], [child for _, child in node.value]
    for i, key in enumerate(keys):
        if any(key.value == earlier.value for earlier in keys[:i]):
            raise InputError(
                f"{path}, line {key.start_mark.line + 1}: '{key.value}' is given twice. Remove one."
            )
    for child in children:
        _refuse_repeated_keys(path, child, visited)


def _assign(values: dict[str, Any], dotted: str, value: Any) -> None:
    *parents, last = dotted.split(".")
    for parent in parents:
        if values.get(parent) is None:
            values[parent] = {}
        values = values[parent]
        if not isinstance(values, dict):
            raise InputError(f"--set {dotted}: '{parent}' has no keys of its own. Set it as a whole.")
    values[last] = value


def _line(node: yaml.Node, keys: Sequence[str | int]) -> int:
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
