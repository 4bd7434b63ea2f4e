"""A list of values for a key makes a variant of the job for each. Several lists make every combination."""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin

from pydantic import BaseModel

from embodia.datasets.card import Card
from embodia.errors import InputError
from embodia.eval.verdict import short_names
from embodia.pipeline.keys import Keys, anchored
from embodia.pipeline.schema import Pipeline
from embodia.platform import plugins
from embodia.platform.config import settings
from embodia.platform.redaction import redacted
from embodia.training.recipe import Recipe

_CAN_VARY = re.compile(r"data\.[^.]+\..+|train\.recipe|train\.set(\..+)?")
_MOST_VARIANTS = 256
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Variant:
    chosen: dict[str, Any]  # its value of each key that varies
    texts: dict[str, str]  # and that value in a name
    keys: Keys
    pipeline: Pipeline
    recipe: Recipe

    def label(self, *sections: str, without: Collection[str] = ()) -> str:
        """Such as `lr=0.001,seed=2`: of all keys that vary, or of those in some sections."""
        keys = [key for key in self.texts if key.startswith(sections or "") and key not in without]
        return ",".join(f"{_short(key, keys)}={self.texts[key]}" for key in keys)


def stage_name(*parts: str) -> str:
    """It is also a folder's, so it holds nothing that a shell would take for its own."""
    return "-".join(filter(None, parts))[:_LONGEST_NAME].encode()[:200].decode(errors="ignore")


def variants(keys: Keys) -> list[Variant]:
    lists = {key: _by_text(value) for key, value in keys.items() if _varies(key, value)}
    if (count := math.prod(map(len, lists.values()))) > _MOST_VARIANTS:
        with keys.blaming(max(lists, key=lambda key: len(lists[key]))):
            raise InputError(f"the lists make {count:,} runs. Shorten them, to {_MOST_VARIANTS} at most.")
    return [_variant(keys, lists, dict(zip(lists, texts, strict=True))) for texts in product(*lists.values())]


def _variant(keys: Keys, lists: Mapping[str, Mapping[str, Any]], texts: dict[str, str]) -> Variant:
    chosen = {key: lists[key][text] for key, text in texts.items()}
    keys = keys.chosen(chosen)
    pipeline, overrides = keys.pipeline(), keys.under("train.set")
    if weights := [data.weight for data in pipeline.data.values() if data.weight]:
        if "data.weights" in overrides:
            with keys.blaming("train.set.data.weights"):
                raise InputError("the data sets have a `weight` each. Remove either.")
        overrides["data.weights"] = weights
    with keys.blaming("train.recipe"):
        file = settings.locate("recipe", pipeline.train.recipe)
    recipe = settings.load("recipe", pipeline.train.recipe, Recipe, overrides)
    if "model" not in overrides and pipeline.train.recipe not in settings.builtins("recipe"):
        recipe = recipe.model_copy(update={"model": anchored("model", recipe.model, file.parent)})
    return Variant(redacted(chosen), texts, keys, pipeline, recipe)


def _varies(key: str, value: Any) -> bool:
    """Where a key takes a list, only a list of lists is a sweep."""
    if not (isinstance(value, list | tuple) and value and _CAN_VARY.fullmatch(key)):
        return False
    if any(isinstance(one, list | tuple) for one in value):
        return True
    match key.split("."):
        case ["data", _, "set", *words]:
            return not _takes_list(Card, words)
        case ["train", "set", "policy" | "objective" as section, *words]:
            group = "policies" if section == "policy" else "objectives"
            kinds = (plugins.load(group, name) for name in plugins.available(group))
            return not any(_takes_list(kind, words) for kind in kinds)
        case ["train", "set", *words]:
            return not _takes_list(Recipe, words)
    return True


def _takes_list(kind: Any, words: Sequence[str]) -> bool:
    """Whether the key that `words` lead to, from a value of the type `kind`, may hold a list."""
    origin, parts = get_origin(kind), get_args(kind)
    if isinstance(kind, TypeAliasType):
        return _takes_list(kind.__value__, words)
    if origin in (Union, UnionType, Annotated):
        return any(_takes_list(part, words) for part in parts)
    if kind is Any or not words:
        return kind is Any or origin in (tuple, list)
    if origin in (dict, tuple, list):  # an item of a list goes by its name
        return _takes_list(parts[origin is dict], words[1:])
    fields = kind.model_fields if isinstance(kind, type) and issubclass(kind, BaseModel) else {}
    return words[0] in fields and _takes_list(fields[words[0]].annotation, words[1:])


def _by_text(values: Sequence[Any]) -> dict[str, Any]:
    """Each value once. Of a path, as much of its end as tells it from the others."""
    values = list({repr(value): value for value in values}.values())
    ends = short_names([redacted(str(value)) for value in values])
    texts = [_text(ends[redacted(str(v))] if isinstance(v, str | Path) else redacted(v)) for v in values]
    if len(set(texts)) < len(texts):
        texts = [f"{number}-{text}" for number, text in enumerate(texts, start=1)]
    return dict(zip(texts, values, strict=True))


def _short(key: str, keys: Sequence[str]) -> str:
    """As few of a key's last words as tell it from the others."""
    words, others = key.split("."), [other.split(".") for other in keys if other != key]
    depths = (n for n in range(1, len(words)) if all(other[-n:] != words[-n:] for other in others))
    return ".".join(word for word in words[-next(depths, len(words)) :] if word != "set") or "set"


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "+".join(f"{_text(key)}={_text(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        return "+".join(map(_text, value)) or "none"
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return re.sub(r"[^\w.+-]+", "-", text.removesuffix(".yaml"))
