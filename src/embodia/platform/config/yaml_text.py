"""This module parses YAML as people mean it.

Plain values follow the rules of YAML 1.2, and any kind of space separates as a plain one does. A repeated key
is refused, and so are a huge document and the characters that a word processor puts in place of YAML's own.
"""

import re
import unicodedata
from typing import Any

import yaml

MAX_BYTES = 1_000_000
_MAX_VALUES = 100_000
_CHARACTERS_PER_VALUE = 100  # a long text counts as several values, as an alias may repeat it
_TOO_MANY_VALUES = f"its aliases or lists make over {_MAX_VALUES:,} values. Write out only what is needed."
_NARROW_SPACES = frozenset("\u00a0\u2002\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f")
_WIDE_SPACES = frozenset("\t\u2003\u3000")  # nobody can tell how deep these indent
_INDENT = re.compile(r"[^\S\r\n]{1,80}+(?=[^\s#\0])")  # bounded, as it is tried at each tab
# Each pattern finds, in a value without quotes, a character that is not what it seems. Each has its fix.
_LOOKALIKES = {
    re.compile(
        "[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]|^[\u200c\u200d]|[\u200c\u200d]$"
    ): ("which cannot be seen. Delete it, or type the line again"),
    re.compile("^[\u2018-\u201f\u00ab](?=[^\u2018-\u201f\u00bb]*[\u2018-\u201f\u00bb]?$)"): (
        'which YAML does not take for a quote. Type " instead'
    ),
    re.compile("^[\u2010-\u2015\u2022\u2212]"): "which YAML does not take for a hyphen. Type - instead",
    re.compile("(?<=[a-z])\uff1a|(?<=[A-Za-z0-9])\uff0c(?= ?[A-Za-z0-9])"): (
        "which YAML does not take for a colon or a comma. Type a plain one, or put the text in quotes"
    ),
}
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

    values_composed = 0

    def peek(self, index: int = 0) -> str:
        """Show the scanner any space as a plain one. Values are copied from the text, and so keep theirs."""
        character = super().peek(index)
        if character in _WIDE_SPACES:
            if index == 0 and not self.flow_level and self._is_indenting():
                raise Invalid(self.line + 1, f"it is indented with {_name(character)}. Use plain spaces.")
            return " "
        return " " if character in _NARROW_SPACES else character

    def _is_indenting(self) -> bool:
        """Tell whether the scanner is in the spaces before the first key or value of a line."""
        indent = _INDENT.match(self.buffer, self.pointer - self.column)
        return indent is not None and self.pointer < indent.end()

    def scan_plain(self) -> yaml.ScalarToken:
        """Scan a key or value without quotes, and refuse a character in it that is not what it seems."""
        token = super().scan_plain()
        check_characters(token.value, token.start_mark.line + 1)
        return token

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Read a node, and stop at too many before the rest of the text has taken time and memory."""
        self.values_composed += 1
        if self.values_composed > _MAX_VALUES:
            raise Invalid(self.line + 1, _TOO_MANY_VALUES)
        return super().compose_node(parent, index)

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


def check_characters(text: str, line: int = 1) -> None:
    """Raise `Invalid` if a key or value holds an invisible character, or one that only looks like YAML's."""
    if text.isascii():
        return
    for pattern, fix in _LOOKALIKES.items():
        found = pattern.search(text)
        if found:
            raise Invalid(line, f"it holds {_name(found[0])}, {fix}.")


def _name(character: str) -> str:
    if character == "\t":
        return "a tab"
    return f"the character U+{ord(character):04X} ({unicodedata.name(character).lower()})"


def _check_and_count(node: yaml.Node, counts: dict[int, int]) -> int:
    """Return how many values a node expands to, and refuse too many values or a repeated key.

    An alias is the same object as its anchor, so `counts` keeps the result for each node by its `id`.
    """
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // _CHARACTERS_PER_VALUE
    if id(node) not in counts:
        counts[id(node)] = _MAX_VALUES + 1  # a node that is met again inside itself has no end
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            children = [child for pair in node.value for child in pair]
        counts[id(node)] = 1 + sum(_check_and_count(child, counts) for child in children)
    if counts[id(node)] > _MAX_VALUES:
        raise Invalid(_line(node), _TOO_MANY_VALUES)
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
