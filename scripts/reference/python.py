"""This module writes the pages on the public functions and on the plug-in types."""

import re
from collections.abc import Iterator

import griffe
import typer

import embodia
from embodia import cli
from scripts.reference import markdown, source
from tests.released.surface import PLUG_IN_TYPES

_FUNCTIONS = """
Every command is a function of the same name, except that `eval` is `evaluate`. It returns what its command
prints with `--json`. Its arguments are named after the flags, with `overrides` for `--set` and `source` for
`--from`. [Conventions](index.md#python) has an example.

A `Location` is a `str` or a `Path`, and an address such as `s3://` must be a `str`. `Overrides` is a
dictionary of dotted keys, a `Summary` is a dictionary of plain JSON values, and a `Callback` is a function
that takes a `Summary`.
"""
_PLUG_IN_TYPES = """
These are the names that a [plug-in](../contributing/plugins.md) may import. They keep working in every later
release: new methods of a protocol are optional, and new fields have defaults.
"""
# These functions have no command, and return objects of these classes.
_OPENED = {
    "open_dataset": "embodia.datasets.episode_view: EpisodeDataset EpisodeView",
    "load_policy": "embodia.checkpoints.loaded_policy: LoadedPolicy",
    "connect": "embodia.realtime.client: Client",
}
_PLUG_IN_NAMES = " ".join(PLUG_IN_TYPES.values()).split()
_SPECIAL_METHODS = ("__init__", "__call__")
_BOOKKEEPING = ("ALWAYS_STORED", "model_config")  # only `Schema` needs to explain these


def functions_page() -> list[str]:
    """Return the blocks of the page on `embodia.__all__`."""
    blocks = ["# Python functions", *map(markdown.paragraph, _FUNCTIONS.split("\n\n"))]
    remaining = set(embodia.__all__)
    for step, commands in typer.main.get_command(cli.app).steps.items():
        blocks.append(f"## {step}")
        for command in commands:
            name = "evaluate" if command.name == "eval" else command.name
            remaining.remove(name)
            link = f"[`embodia {command.name}`](commands.md#embodia-{command.name})"
            blocks += [*_public(name), f"The page on {link} explains each argument."]
    blocks.append("## Use data and policies in your own program")
    for name, returned in _OPENED.items():
        remaining.remove(name)
        blocks += _public(name)
        module, classes = returned.split(": ")
        for class_name in classes.split():
            blocks += [f"### {class_name}", *_class(source.find(module, class_name), is_built_by_users=False)]
    blocks.append("## Errors")
    for name in sorted(remaining):
        assert issubclass(getattr(embodia, name), Exception), f"{name} needs a place on this page"
        blocks += _public(name)
    return blocks


def _public(name: str) -> list[str]:
    return [f"### embodia.{name}", *_definition(source.find("embodia", name))]


def plug_in_types_page() -> list[str]:
    """Return the blocks of the page on the names that plug-ins may import."""
    blocks = ["# Plug-in types", markdown.paragraph(_PLUG_IN_TYPES)]
    described = set()
    for module, names in PLUG_IN_TYPES.items():
        blocks.append(f"## {module}")
        for name in names.split():
            definition = source.find(module, name)
            if definition.path in described:
                blocks.append(f"This module also offers [`{name}`](#{markdown.anchor(name)}).")
            else:
                described.add(definition.path)
                blocks += [f"### {name}", *_definition(definition)]
    return blocks


def _definition(definition: griffe.Object) -> Iterator[str]:
    if definition.is_class:
        yield from _class(definition, is_built_by_users=True)
    elif definition.is_function:
        yield markdown.fenced("python", source.signature(definition))
        yield _prose(definition)
    else:
        yield markdown.fenced("python", "\n".join(source.code(definition)))
        yield _prose(definition)


def _class(definition: griffe.Class, is_built_by_users: bool) -> Iterator[str]:
    """Yield a class's docstring, a table of its fields and properties, and then its methods."""
    yield _prose(definition)
    bases = [str(base) for base in definition.bases]
    if "Protocol" in bases:
        yield f"`{definition.name}` is a protocol."
    public_bases = [f"[`{base}`](#{markdown.anchor(base)})" for base in bases if base in _PLUG_IN_NAMES]
    if public_bases and is_built_by_users and definition.name != "Schema":  # whose base is pydantic's
        yield f"`{definition.name}` also has the members of {markdown.listed(public_bases)}."
    special = _SPECIAL_METHODS if is_built_by_users else ()
    members = [
        member
        for name, member in definition.members.items()
        if not member.is_alias and (not name.startswith("_") or name in special)
    ]
    attributes = [member for member in members if member.is_attribute and _is_declared(member)]
    yield markdown.table(["Attribute", "Type and default", "Meaning"], map(_attribute_row, attributes))
    for method in members:
        if method.is_function:
            yield from _definition(method)


def _is_declared(attribute: griffe.Attribute) -> bool:
    """Tell a field or a property from what a method assigns, which the class's docstring lists if public."""
    if attribute.name in _BOOKKEEPING and attribute.parent.name != "Schema":
        return False
    return not source.code(attribute)[0].lstrip().startswith(("self.", "[("))


def _attribute_row(attribute: griffe.Attribute) -> list[str]:
    kind = " = ".join(str(part) for part in (attribute.annotation, attribute.value) if part)
    meaning = source.docstring(attribute) or source.comment(attribute)
    return [f"`{attribute.name}`", f"`{kind}`" if kind else "", markdown.escaped(meaning)]


def _prose(definition: griffe.Object) -> str:
    """Return a docstring as Markdown. Its section "Attributes:" becomes a list."""
    text, mark, attributes = source.docstring(definition).partition("Attributes:\n")
    items = re.sub(r"^    (\w+):", r"- `\1`:", attributes, flags=re.MULTILINE)
    return markdown.escaped(f"{text}It has these attributes:\n\n{items}" if mark else text)
