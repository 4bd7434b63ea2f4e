"""A pipeline's file as dotted keys, each with the place where it was written."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from embodia.checkpoints.resolve import is_built_in
from embodia.errors import InputError
from embodia.pipeline.schema import Pipeline
from embodia.platform.config import settings
from embodia.platform.config.settings import Placed
from embodia.platform.storage.hub import is_hub_name

_OF_ANOTHER_FILE = re.compile(r"((?:data\.[^.]+|train|eval)\.set)\.(.+)")
_PATHS = {
    "source": r"data\.[^.]+\.(source|set\.droid_labels)",
    "dataset": r"data\.[^.]+\.dataset",
    "card": r"data\.[^.]+\.card",
    "recipe": r"train\.recipe",
    "model": r"train\.set\.model",
    "suite": r"eval\.suite",
}


class Keys(Placed):
    """`optimizer: {lr: 1}` and `optimizer.lr: 1` are the same key."""

    def __init__(self, name: str | Path, overrides: Mapping[str, Any]) -> None:
        path = settings.locate("pipeline", name)
        super().__init__({}, {"": str(path)})
        self.title, self._command = path.stem, f"pipeline {name}, as overridden"
        # Nobody keeps their recordings beside a built-in file.
        self.folder = Path.cwd() if str(name) in settings.builtins("pipeline") else path.absolute().parent
        values, tree = settings.read(path)
        for words, value in _parts(values):
            key, place = ".".join(map(str, words)), f"{path}, line {settings.line_of(tree, words)}"
            if key in self:
                raise InputError(f"{place}: '{key}' is given twice. Remove one.")
            self._note(key, value, place)
        for key, value in overrides.items():
            for old in [old for old in self if old.startswith(f"{key}.") or key.startswith(f"{old}.")]:
                del self[old]
            self._put(key, value, self._command)

    def _put(self, key: str, value: Any, place: str) -> None:
        if isinstance(value, Mapping):
            self.pop(key, None)
        for words, part in _parts({key: value}):
            self._note(".".join(map(str, words)), part, place)

    def _note(self, key: str, value: Any, place: str) -> None:
        self.places[key] = place
        if not (isinstance(value, Mapping) and value):
            self[key] = value
        while key := key.rpartition(".")[0]:
            self.places.setdefault(key, place)

    def chosen(self, values: Mapping[str, Any]) -> "Keys":
        """With one value for each key of a sweep, and with absolute paths."""
        keys = copy.deepcopy(self)
        for key, value in values.items():
            keys._put(key, value, self.place(key))
        for key, value in keys.items():
            if kind := next((kind for kind in _PATHS if re.fullmatch(_PATHS[kind], key)), None):
                folder = Path.cwd() if keys.place(key) == self._command else self.folder
                several = isinstance(value, list | tuple)
                found = [anchored(kind, one, folder) for one in (value if several else [value])]
                keys[key] = found if several else found[0]
        return keys

    def pipeline(self) -> Pipeline:
        own, sets = Placed({}, self.places), dict[str, dict[str, Any]]()
        for key, value in self.items():
            if theirs := _OF_ANOTHER_FILE.fullmatch(key):
                sets.setdefault(theirs[1], {})[theirs[2]] = value
                own[theirs[1]] = sets[theirs[1]]
            elif value is not None:
                own[key] = value
        return settings.checked({}, own, Pipeline, lambda words: self.place(".".join(map(str, words))))

    def under(self, section: str) -> Placed:
        """The keys that a `set` gives a card, recipe or suite."""

        def below(items: Mapping[str, Any]) -> dict[str, Any]:
            return {k.removeprefix(f"{section}."): v for k, v in items.items() if k.startswith(f"{section}.")}

        return Placed(copy.deepcopy(below(self)), below(self.places) | {"": self.place(section)})

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        """Tells which key a refusal is about."""
        try:
            yield
        except InputError as error:
            if str(error).startswith((self.place(""), self._command)):
                raise
            raise InputError(f"{self.place(key)}: {key}: {error}") from error


def _parts(values: Mapping[Any, Any], *above: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each section, and then what it holds."""
    for key, value in values.items():
        yield (*above, key), value
        if isinstance(value, Mapping):
            yield from _parts(value, *above, key)


def anchored(kind: str, name: Any, folder: Path) -> Any:
    """A path starts from `folder`. An address, a built-in name and a name on the hub stay as they are."""
    name = str(name) if isinstance(name, Path) else name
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
        case "model":
            is_unknown = is_word and not (folder / name).exists()
            return is_unknown or is_built_in(name) or on_the_hub
    return kind == "source" and on_the_hub
