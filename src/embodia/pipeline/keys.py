"""This module reads a pipeline's file as dotted keys, and remembers where each key was written.

That place goes into error messages, and decides which folder a relative path starts from.
"""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from embodia.checkpoints.planner_ref import SIMULATOR
from embodia.checkpoints.resolve import is_built_in
from embodia.errors import InputError
from embodia.pipeline.schema import Pipeline
from embodia.platform.config import settings
from embodia.platform.config.settings import LocatedOverrides
from embodia.platform.storage.hub import is_hub_name

# A key under a `set` belongs to a card, a recipe or a suite.
_KEY_UNDER_SET = re.compile(r"(?P<section>(?:data\.[^.]+|train|reinforce|eval)\.set)\.(?P<key>.+)")
# These keys may hold paths. They are listed by the kind of thing that they name.
_PATH_KEYS = {
    "source": r"data\.[^.]+\.(source|set\.(droid_labels|pictures|clicks))",
    "dataset": r"data\.[^.]+\.dataset",
    "card": r"data\.[^.]+\.(simulator\.)?card|(eval\.set|reinforce\.set\.suite)\.simulator\.card",
    "recipe": r"(train|reinforce)\.recipe",
    "model": r"data\.[^.]+\.model|train\.set\.model",
    "suite": r"(reinforce|eval)\.suite",
    "planner": r"eval\.planner",
    "output": r"reuse",
}


class Keys(LocatedOverrides):
    """This mapping holds a pipeline's values by dotted key, after the overrides.

    Nesting makes no difference: `optimizer: {lr: 1}` and `optimizer.lr: 1` are the same key.
    """

    def __init__(self, name: str | Path, overrides: Mapping[str, Any]) -> None:
        path = settings.locate("pipeline", name)
        super().__init__({}, {"": str(path)})
        self.title = path.stem
        self._place_of_overrides = f"pipeline {name}, as overridden"
        # Relative paths start from this folder. Nobody keeps their recordings beside a built-in file.
        self.folder = Path.cwd() if str(name) in settings.builtins("pipeline") else path.absolute().parent
        self._read_file(path)
        for key, value in overrides.items():
            self._override(key, value)

    def _read_file(self, path: Path) -> None:
        values, tree = settings.read(path)
        for words, value in _walk(values):
            key = _dotted(words)
            place = f"{path}, line {settings.line_of(tree, words)}"
            if key in self:
                raise InputError(f"{place}: '{key}' is given twice. Remove one.")
            self._store(key, value, place)

    def _override(self, key: str, value: Any) -> None:
        """Set a key from the command line, in place of all values that lie under or above it."""
        replaced = [old for old in self if old.startswith(f"{key}.") or key.startswith(f"{old}.")]
        for old in replaced:
            del self[old]
        self._store_nested(key, value, self._place_of_overrides)

    def _store_nested(self, key: str, value: Any, place: str) -> None:
        """Store a value, or each value within it if it is a mapping."""
        if isinstance(value, Mapping):
            self.pop(key, None)
        for words, nested in _walk({key: value}):
            self._store(_dotted(words), nested, place)

    def _store(self, key: str, value: Any, place: str) -> None:
        """Record the place of a key and of the sections above it. A section with keys has no value itself."""
        self.places[key] = place
        is_section = isinstance(value, Mapping) and len(value) > 0
        if not is_section:
            self[key] = value
        section = key
        while section := section.rpartition(".")[0]:
            self.places.setdefault(section, place)

    def for_variant(self, chosen: Mapping[str, Any]) -> "Keys":
        """Return a copy that has the `chosen` value for each key of a sweep, and absolute paths."""
        keys = copy.deepcopy(self)
        for key, value in chosen.items():
            keys._store_nested(key, value, self.place(key))
        for key, value in keys.items():
            kind = _kind_of_path(key)
            if kind is None:
                continue
            folder = Path.cwd() if keys.place(key) == self._place_of_overrides else self.folder
            if isinstance(value, list | tuple):
                keys[key] = [make_absolute(kind, name, folder) for name in value]
            else:
                keys[key] = make_absolute(kind, value, folder)
        return keys

    def pipeline(self) -> Pipeline:
        """Validate the keys as a pipeline. Those under a `set` stay dotted, for their own file to check."""
        values = LocatedOverrides({}, self.places)
        set_sections: dict[str, dict[str, Any]] = {}
        for key, value in self.items():
            under_set = _KEY_UNDER_SET.fullmatch(key)
            if under_set:
                section = under_set["section"]
                set_sections.setdefault(section, {})[under_set["key"]] = value
                values[section] = set_sections[section]
            elif value is not None:
                values[key] = value
        return settings.validate({}, values, Pipeline, lambda words: self.place(_dotted(words)))

    def under(self, section: str) -> LocatedOverrides:
        """Return the keys that a `set` section gives to its card, recipe or suite, with their places."""
        prefix = f"{section}."

        def within_section(items: Mapping[str, Any]) -> dict[str, Any]:
            return {key.removeprefix(prefix): value for key, value in items.items() if key.startswith(prefix)}

        places = within_section(self.places) | {"": self.place(section)}
        return LocatedOverrides(copy.deepcopy(within_section(self)), places)

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        """Prefix an `InputError` with `key` and its place, unless it already names such a place."""
        try:
            yield
        except InputError as error:
            if str(error).startswith((self.place(""), self._place_of_overrides)):
                raise
            raise InputError(f"{self.place(key)}: {key}: {error}") from error


def _dotted(words: Iterable[Any]) -> str:
    return ".".join(map(str, words))


def _walk(values: Mapping[Any, Any], *parents: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield every nested value with the keys that lead to it. A section comes before what it holds."""
    for key, value in values.items():
        yield (*parents, key), value
        if isinstance(value, Mapping):
            yield from _walk(value, *parents, key)


def _kind_of_path(key: str) -> str | None:
    for kind, pattern in _PATH_KEYS.items():
        if re.fullmatch(pattern, key):
            return kind
    return None


def make_absolute(kind: str, name: Any, folder: Path) -> Any:
    """Resolve a path from `folder`. An address, a built-in name and a name on the hub stay as they are."""
    if isinstance(name, Path):
        name = str(name)
    if not isinstance(name, str) or not name or "://" in name:
        return name
    if _is_a_name(kind, name, folder):
        return name
    try:
        return str((folder / Path(name).expanduser()).resolve())
    except RuntimeError:  # there is no such user, so the tilde is part of the name
        return str(folder / name)


def _is_a_name(kind: str, name: str, folder: Path) -> bool:
    """Tell whether `name` is that of a built-in file or model, or one on the hub, and so not a path."""
    is_word = bool(re.fullmatch(r"[\w-]+", name))
    # A name that is a path from here too would be opened there, and not where the pipeline meant it.
    on_the_hub = is_hub_name(name, folder) and is_hub_name(name)
    match kind:
        case "card" | "recipe" | "suite":
            return name in settings.builtins(kind) or (is_word and not (folder / name).is_file())
        case "planner":
            return name == SIMULATOR or on_the_hub
        case "model":
            is_unknown = is_word and not (folder / name).exists()
            return is_unknown or is_built_in(name) or on_the_hub
    return kind == "source" and on_the_hub
