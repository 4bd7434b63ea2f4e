"""YAML as people mean it: by version 1.2's rules for plain values, with no repeated key and no alias bomb."""

import re
from typing import Any

import yaml

_MOST_VALUES = 100_000
_PLAIN_VALUES = {  # PyYAML's own take 1e-4 for a text, `no` for false, 010 for 8 and 12:30 for 750
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d+(_\d+)*",
    "float": r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|\.inf)|\.nan",
    "merge": "<<",
}


class Invalid(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(rf"({form})\Z")) for tag, form in _PLAIN_VALUES.items()
        ]
    }

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return int(node.value) if node.tag.endswith(":int") else super().construct_object(node, deep)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Invalid(
                node.start_mark.line + 1, "this is not valid YAML (it does not fit its tag)."
            ) from error


def parse(text: str | bytes) -> tuple[Any, yaml.Node | None]:
    """The value, and the tree that tells each part's line."""
    try:
        loader = _Loader(text)
        if (tree := loader.get_single_node()) is None:
            return None, None
        _check(tree, {})
        return loader.construct_document(tree), tree
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Invalid(line, f"this is not valid YAML ({error.problem}).") from error
    except yaml.reader.ReaderError as error:
        line = len(text[: error.position + 1].splitlines())
        raise Invalid(line, "this is not text that YAML can read. Save it as UTF-8.") from error
    except RecursionError as error:
        raise Invalid(loader.line + 1, "this is nested too deeply. Close its brackets.") from error


def _check(node: yaml.Node, sizes: dict[int, int]) -> int:
    """Returns how many values a node stands for, with its aliases written out."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in sizes:
        sizes[id(node)] = _MOST_VALUES + 1  # if it is met again from within, it has no end
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            children = [child for pair in node.value for child in pair]
        sizes[id(node)] = 1 + sum(_check(child, sizes) for child in children)
    if sizes[id(node)] > _MOST_VALUES:
        problem = f"its aliases or lists make over {_MOST_VALUES:,} values. Write out only what is needed."
        raise Invalid(node.start_mark.line + 1, problem)
    return sizes[id(node)]


def _refuse_repeats(keys: list[yaml.ScalarNode]) -> None:
    """YAML's loader would silently keep the last."""
    seen = set()
    for key in keys:
        if key.value in seen:
            raise Invalid(key.start_mark.line + 1, f"'{key.value}' is given twice. Remove one.")
        seen.add(key.value)
