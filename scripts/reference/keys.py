"""This module turns schemas into tables of keys, each with its type, default and description."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAliasType, get_args, get_origin

from embodia.schema import Schema
from scripts.reference import markdown, source, values

_INTERNAL = "Internal:"  # a docstring that starts so keeps its key out of the reference
_CHOICE = "type"  # this key chooses a plug-in, whose schema has a section of its own


@dataclass(frozen=True)
class Section:
    """A section has the keys of one schema, and those of the nested schemas that have no section."""

    title: str
    schema: type[Schema]
    prefix: str = ""  # what users write before each key
    note: str = ""
    beyond: type[Schema] | None = None  # the keys that it shares with this schema stand elsewhere


@dataclass(frozen=True)
class Page:
    """A page holds the keys of one kind of file."""

    file: str
    title: str
    introduction: str
    sections: Sequence[Section]


class Key(NamedTuple):
    """A key is one row of a table."""

    schema: type[Schema]
    name: str
    dotted: str

    @property
    def description(self) -> str:
        """The key's docstring."""
        return source.key_docstring(self.schema, self.name)

    @property
    def nested(self) -> list[tuple[type[Schema], str]]:
        """The schemas that the key's value may have, each with what comes before their keys."""
        return list(_schemas_in(self.schema.model_fields[self.name].annotation, f"{self.dotted}."))


def _schemas_in(annotation: Any, prefix: str) -> Iterator[tuple[type[Schema], str]]:
    if isinstance(annotation, TypeAliasType):
        yield from _schemas_in(annotation.__value__, prefix)
    elif isinstance(annotation, type) and issubclass(annotation, Schema):
        if annotation.__name__ not in values.STORED_ONLY:
            yield annotation, prefix
    else:
        step = {dict: "NAME.", tuple: "ITEM."}.get(get_origin(annotation), "")
        for argument in get_args(annotation):
            yield from _schemas_in(argument, prefix + step)


def addresses(pages: Sequence[Page]) -> dict[type[Schema], str]:
    """Return where each schema that has a section is described."""
    found: dict[type[Schema], str] = {}
    for page in pages:
        for section in page.sections:
            found.setdefault(section.schema, f"{page.file}#{markdown.anchor(section.title)}")
    return found


def keys_of(section: Section, elsewhere: Mapping[type[Schema], str]) -> list[Key]:
    """List a section's keys. A nested schema's follow its first use, unless it is described `elsewhere`."""
    seen = set(elsewhere)

    def walk(schema: type[Schema], prefix: str, beyond: type[Schema] | None) -> Iterator[Key]:
        for name in schema.model_fields:
            key = Key(schema, name, prefix + name)
            is_hidden = key.description.startswith(_INTERNAL) or name == _CHOICE
            if is_hidden or (beyond and _is_inherited(key, beyond)):
                continue
            yield key
            for nested, nested_prefix in key.nested:
                if nested not in seen and _CHOICE not in nested.model_fields:
                    seen.add(nested)
                    described_base = next((base for base in nested.__bases__ if base in elsewhere), None)
                    yield from walk(nested, nested_prefix, described_base)

    return list(walk(section.schema, section.prefix, section.beyond))


def _is_inherited(key: Key, base: type[Schema]) -> bool:
    """Tell whether `base` has the key, and no class between the two declares it again."""
    between = [one for one in key.schema.__mro__ if one not in base.__mro__]
    return not any(key.name in vars(one).get("__annotations__", {}) for one in between)


def render(pages: Sequence[Page]) -> dict[str, list[str]]:
    """Return the blocks of each page, by its file's name."""
    places = addresses(pages)
    rendered = {}
    for page in pages:
        blocks = [f"# {page.title}", *map(markdown.paragraph, page.introduction.split("\n\n"))]
        for section in page.sections:
            rows = [_row(key, places, page.file) for key in keys_of(section, places)]
            blocks += [
                f"## {section.title}",
                markdown.paragraph(section.note),
                markdown.table(["Key", "Type", "Default", "Meaning"], rows),
                *map(markdown.paragraph, _remarks(section.schema)),
            ]
        rendered[page.file] = blocks
    return rendered


@cache
def _json_schema(schema: type[Schema]) -> dict[str, Any]:
    return schema.model_json_schema()


def _row(key: Key, places: Mapping[type[Schema], str], file: str) -> list[str]:
    described = _json_schema(key.schema)
    kind = values.type_in_words(described["properties"][key.name], described.get("$defs", {}))
    meaning = re.sub(r"\bNone\b(?! of)", "`null`", markdown.escaped(key.description))
    links = {schema: place.removeprefix(file) for schema, place in places.items()}
    for nested, _ in key.nested:
        if _CHOICE in nested.model_fields:
            choices = [
                f"[`{schema.model_fields[_CHOICE].default}`]({link})"
                for schema, link in links.items()
                if issubclass(schema, nested)
            ]
            meaning += f" Its `{_CHOICE}` is {markdown.listed([*choices, 'the name of a plug-in'], 'or')}."
        elif nested in links:
            kind = re.sub("sections?|mapping", rf"[\g<0>]({links[nested]})", kind)
    return [f"`{key.dotted}`", kind, _default(key), meaning]


def _default(key: Key) -> str:
    field = key.schema.model_fields[key.name]
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    is_empty = default is None or isinstance(default, Schema) or default in ({}, (), "")
    return "" if is_empty else f"`{values.as_yaml(default)}`"


def _remarks(schema: type[Schema]) -> Iterator[str]:
    """Yield a sentence for each group of keys that a policy's settings declare."""
    sentences = {
        "INFERENCE_KEYS": "You can change these [inference settings](index.md#inference-settings) after "
        "training",
        "SPEED_KEYS": "These keys change no result, so a run may change them when it resumes",
        "REINFORCEMENT_KEYS": "Besides inference settings, reinforcement learning may change these keys",
        "PRETRAINED_KEYS": "For another trainer's checkpoint, commands also take these keys with `--set`",
    }
    for group, sentence in sentences.items():
        names = [f"`policy.{name}`" for name in getattr(schema, group, ())]
        if names:
            yield f"{sentence}: {markdown.listed(names)}."
