"""This module parses YAML as people mean it.

Plain values follow the rules of YAML 1.2. A repeated key is refused, and so are aliases that expand to a huge
document.
"""

import re
from typing import Any

import yaml

_MAX_VALUES = 100_000
# PyYAML's own patterns take 1e-4 for a text, `no` for false, 010 for 8 and 12:30 for 750.
_PLAIN_VALUES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d+(_\d+)*",
    "float": r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|\.inf)|\.nan",
    "merge": "<<",
}
_RESOLVERS = [
    (f"tag:yaml.org,2002:{tag}", re.compile(rf"({pattern})\Z")) for tag, pattern in _PLAIN_VALUES.items()
]


class Invalid(Exception):
    """This error says what is wrong with a YAML text, and on which line, counted from 1."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class _Loader(yaml.SafeLoader):
    """This loader is PyYAML's safe one, with our patterns for plain values."""

    # PyYAML files its patterns by a value's first character, and tries those under None on every value.
    yaml_implicit_resolvers = {None: _RESOLVERS}  # noqa: RUF012

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Build a node's value. An integer is always decimal, even with a leading zero."""
        try:
            if node.tag.endswith(":int"):
                return int(node.value)
            return super().construct_object(node, deep)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Invalid(_line(node), "this is not valid YAML (it does not fit its tag).") from error


def parse(text: str | bytes) -> tuple[Any, yaml.Node | None]:
    """Return a document's value, and the tree that knows each part's line. An empty text has neither."""
    try:
        loader = _Loader(text)
        tree = loader.get_single_node()
        if tree is None:
            return None, None
        _check_and_count(tree, {})
        return loader.construct_document(tree), tree
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Invalid(line, f"this is not valid YAML ({error.problem}).") from error
    except yaml.reader.ReaderError as error:
        line = len(text[: error.position + 1].splitlines())
        raise Invalid(line, "this is not text that YAML can read. Save it as UTF-8.") from error
    except RecursionError as error:
        raise Invalid(loader.line + 1, "this is nested too deeply. Close its brackets.") from error


def _check_and_count(node: yaml.Node, counts: dict[int, int]) -> int:
    """Return how many values a node expands to, and refuse too many values or a repeated key.

    An alias is the same object as its anchor, so `counts` keeps the result for each node by its `id`.
    """
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in counts:
        counts[id(node)] = _MAX_VALUES + 1  # a node that is met again inside itself has no end
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            children = [child for pair in node.value for child in pair]
        counts[id(node)] = 1 + sum(_check_and_count(child, counts) for child in children)
    if counts[id(node)] > _MAX_VALUES:
        problem = f"its aliases or lists make over {_MAX_VALUES:,} values. Write out only what is needed."
        raise Invalid(_line(node), problem)
    return counts[id(node)]


def _refuse_repeats(keys: list[yaml.ScalarNode]) -> None:
    """Raise if a mapping has a key twice, of which PyYAML would silently keep the last."""
    seen = set()
    for key in keys:
        if key.value in seen:
            raise Invalid(_line(key), f"'{key.value}' is given twice. Remove one.")
        seen.add(key.value)


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1
