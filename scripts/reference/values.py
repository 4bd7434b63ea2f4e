"""This module words a key's type and default for someone who writes YAML."""

import json
import re
from collections.abc import Mapping
from typing import Any

from scripts.reference import markdown

type Node = Mapping[str, Any]  # of a JSON schema

STORED_ONLY = ("BaseModelRef",)  # a checkpoint holds this section where a recipe has a name

_NOUNS = {"string": "text", "integer": "integer", "number": "number", "object": "mapping"}
_HUGE = 4096  # an upper bound this high only guards against absurd values, and would distract


def as_yaml(value: Any) -> str:
    """Return a value as a user would write it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_yaml, value)) + "]"
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./-]*", value):
        return value
    return f"{value:g}".replace("e-0", "e-") if isinstance(value, float) else json.dumps(value)


def type_in_words(node: Node, definitions: Mapping[str, Node]) -> str:
    """Describe the values that a key takes. `definitions` holds what the schema refers to by name."""
    return markdown.listed(list(dict.fromkeys(_alternatives(node, definitions))) or ["anything"], "or")


def _alternatives(node: Node, definitions: Mapping[str, Node]) -> list[str]:
    if "$ref" in node:
        return _alternatives(definitions[node["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in node:
        return [words for option in node["anyOf"] for words in _alternatives(option, definitions)]
    if "enum" in node or "const" in node:
        return [f"`{as_yaml(choice)}`" for choice in node.get("enum", [node.get("const")])]
    if "properties" in node:
        return [] if node["title"] in STORED_ONLY else ["section"]
    match node.get("type"):
        case None | "null":  # the default and the description say what null means
            return []
        case "boolean":
            return ["`true`", "`false`"]
        case "array":
            return [_list_in_words(node, definitions)]
        case kind:
            return [_NOUNS[kind] + _bounds(node)]


def _list_in_words(node: Node, definitions: Mapping[str, Node]) -> str:
    items = node.get("prefixItems")
    item = type_in_words(items[0] if items else node.get("items", {}), definitions)
    plural = re.sub(r"\b(text|integer|number|mapping|section)\b", r"\1s", item)
    return f"list of {len(items)} {plural}" if items else f"list of {plural}"


def _bounds(node: Node) -> str:
    signs = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "&lt;"}
    bounds = [f"{sign} {node[key]:g}" for key, sign in signs.items() if node.get(key, _HUGE) < _HUGE]
    if "multipleOf" in node:
        bounds.append(f"a multiple of {node['multipleOf']}")
    return f" ({', '.join(bounds)})" if bounds else ""
