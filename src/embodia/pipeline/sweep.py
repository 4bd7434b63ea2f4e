"""This module expands a sweep into variants of the job, and names them.

A list of values for a key makes a variant for each value. Several lists make every combination.
"""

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
from embodia.eval.suite import Suite
from embodia.eval.verdict import short_names
from embodia.pipeline.keys import Keys, make_absolute
from embodia.pipeline.schema import Pipeline
from embodia.platform import plugins
from embodia.platform.config import settings
from embodia.platform.redaction import redacted
from embodia.training import recipe_kind
from embodia.training.on_policy.recipe import ReinforceRecipe
from embodia.training.recipe import Recipe

_SWEEPABLE_KEY = re.compile(r"data\.[^.]+\..+|(train|reinforce)\.(recipe|set(\..+)?)")
_MAX_VARIANTS = 256
_MAX_NAME_CHARACTERS = 100
_MAX_NAME_BYTES = 200  # file systems limit a name in bytes, and a character may take several


@dataclass(frozen=True)
class Variant:
    """A variant is the job with one value for each swept key. A job without a sweep has a single variant."""

    chosen: dict[str, Any]  # the value of each swept key
    texts: dict[str, str]  # the same values, as they are written in names
    keys: Keys
    pipeline: Pipeline
    recipe: Recipe

    def label(self, *prefixes: str, without: Collection[str] = ()) -> str:
        """Return a label such as `lr=0.001,seed=2`, of all swept keys or of those with one of `prefixes`."""
        keys = [key for key in self.texts if key not in without]
        if prefixes:
            keys = [key for key in keys if key.startswith(prefixes)]
        return ",".join(f"{_short_key(key, keys)}={self.texts[key]}" for key in keys)

    def training_label(self, without: Collection[str] = ()) -> str:
        """Return the label of the swept keys that bear on the train stage."""
        return self.label("data.", "train.", without=without)


def stage_name(*parts: str) -> str:
    """Join the parts of a stage's name, and cut it to a length that suits a folder.

    The name is typed in shells, so the parts must be free of special characters, as labels are.
    """
    name = "-".join(part for part in parts if part)[:_MAX_NAME_CHARACTERS]
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")


def variants(keys: Keys) -> list[Variant]:
    """Return a variant for each combination of the swept keys' values."""
    swept = {key: _values_by_text(value) for key, value in keys.items() if _is_swept(key, value)}
    count = math.prod(len(values) for values in swept.values())
    if count > _MAX_VARIANTS:
        longest = max(swept, key=lambda key: len(swept[key]))
        with keys.blaming(longest):
            raise InputError(f"the lists make {count:,} runs. Shorten them, to {_MAX_VARIANTS} at most.")
    all_variants = []
    for combination in product(*swept.values()):
        texts = dict(zip(swept, combination, strict=True))
        chosen = {key: swept[key][text] for key, text in texts.items()}
        all_variants.append(_variant(keys, chosen, texts))
    return all_variants


def _variant(all_keys: Keys, chosen: dict[str, Any], texts: dict[str, str]) -> Variant:
    keys = all_keys.for_variant(chosen)
    pipeline = keys.pipeline()
    recipe = _load_recipe(keys, pipeline)
    return Variant(redacted(chosen), texts, keys, pipeline, recipe)


def _load_recipe(keys: Keys, pipeline: Pipeline) -> Recipe:
    """Load the pipeline's recipe, with the keys under `train.set` and the data sets' weights."""
    overrides = keys.under("train.set")
    weights = [data.weight for data in pipeline.data.values() if data.weight]
    if weights:
        if "data.weights" in overrides:
            with keys.blaming("train.set.data.weights"):
                raise InputError("the data sets have a `weight` each. Remove either.")
        overrides["data.weights"] = weights
    name = pipeline.train.recipe
    with keys.blaming("train.recipe"):
        file = settings.locate("recipe", name)
        recipe_kind.require_imitation(name, overrides)
    recipe = settings.load("recipe", name, Recipe, overrides)
    if recipe.trains_planner:
        with keys.blaming("train.recipe"):
            raise InputError(
                f"{name} trains a planner, and a pipeline trains policies. Use `embodia train {name}`, and "
                "give that run as `eval.planner`."
            )
    if "model" in overrides or name in settings.builtins("recipe"):
        return recipe
    return recipe.model_copy(update={"model": make_absolute("model", recipe.model, file.parent)})


def _is_swept(key: str, value: Any) -> bool:
    """Tell whether a value lists alternatives. Where a key takes a list, only a list of lists does."""
    if not (isinstance(value, list | tuple) and value and _SWEEPABLE_KEY.fullmatch(key)):
        return False
    if any(isinstance(item, list | tuple) for item in value):
        return True
    match key.split("."):
        case ["data", _, "set", *words]:
            return not _takes_list(Card, words)
        case ["train" | "reinforce", "set", "policy" | "objective" as section, *words]:
            group = "policies" if section == "policy" else "objectives"
            schemas = plugins.load_all(group).values()
            return not any(_takes_list(schema, words) for schema in schemas)
        case ["train", "set", *words]:
            return not _takes_list(Recipe, words)
        case ["reinforce", "set", "suite", *words]:
            return not _takes_list(Suite, words)
        case ["reinforce", "set", *words]:
            return not _takes_list(ReinforceRecipe, words)
    return True


def _takes_list(annotation: Any, words: Sequence[str]) -> bool:
    """Tell whether the key that `words` lead to, within a value of this type, may hold a list."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return _takes_list(annotation.__value__, words)
    if origin in (Union, UnionType, Annotated):
        return any(_takes_list(argument, words) for argument in arguments)
    if annotation is Any:
        return True
    if not words:
        return origin in (tuple, list)
    if origin is dict:
        return _takes_list(arguments[1], words[1:])
    if origin in (tuple, list):  # the first word is the name of an item
        return _takes_list(arguments[0], words[1:])
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        field = annotation.model_fields.get(words[0])
        return field is not None and _takes_list(field.annotation, words[1:])
    return False


def _values_by_text(values: Sequence[Any]) -> dict[str, Any]:
    """Return each distinct value under a text of its own, for names.

    A path is shortened to as much of its end as tells it from the others.
    """
    distinct = list({repr(value): value for value in values}.values())
    shortened = short_names([redacted(str(value)) for value in distinct])
    texts = []
    for value in distinct:
        shown = shortened[redacted(str(value))] if isinstance(value, str | Path) else redacted(value)
        texts.append(_as_text(shown))
    if len(set(texts)) < len(texts):
        texts = [f"{number}-{text}" for number, text in enumerate(texts, start=1)]
    return dict(zip(texts, distinct, strict=True))


def _short_key(key: str, keys: Sequence[str]) -> str:
    """Shorten a dotted key to as few of its last words as tell it from the other `keys`."""
    words = key.split(".")
    others = [other.split(".") for other in keys if other != key]
    length = 1
    while length < len(words) and any(other[-length:] == words[-length:] for other in others):
        length += 1
    return ".".join(word for word in words[-length:] if word != "set") or "set"


def _as_text(value: Any) -> str:
    """Write a value in characters that are safe in a folder's name and in a shell."""
    if isinstance(value, Mapping):
        return "+".join(f"{_as_text(key)}={_as_text(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        return "+".join(map(_as_text, value)) or "none"
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return re.sub(r"[^\w.+-]+", "-", text.removesuffix(".yaml"))
