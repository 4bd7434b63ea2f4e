"""A program that was written against a release keeps working. Each release wrote its own list."""

import json
import pkgutil
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest

import embodia
from tests.released import surface

LISTS = sorted(Path(__file__).parent.glob("*.json"))
CHANGED_DEFAULTS = {
    "loader_threads = 3": 'loader_threads = "auto"',  # it changes no result, and 3 is still accepted
    "eval.suite (required)": "eval.suite = []",  # every released pipeline gives it
}


def test_the_first_release_is_held():
    assert "0.1.0.json" in [file.name for file in LISTS]


@pytest.mark.parametrize("file", LISTS, ids=lambda file: file.stem)
def test_nothing_released_is_gone_and_nothing_new_is_required(file):
    released, types = json.loads(file.read_text()), defaultdict(str)
    for kind, *words in map(str.split, released):
        if kind == "type":
            types[words[0]] += f" {words[1]}"
    now = surface.describe(types)
    assert released.keys() - now.keys() == set()
    for part, lines in released.items():
        gone = {CHANGED_DEFAULTS.get(line, line).removesuffix(" (required)") for line in lines}
        gone -= {line.removesuffix(" (required)") for line in now[part]}
        assert gone == set(), part
        # What a new method or section requires is asked only of those who use it.
        known = {line.split()[0].removesuffix(":") for line in lines}
        for line in set(now[part]) - set(lines):
            owner = line.partition(": ")[0] if ": " in line else line.split()[0].rpartition(".")[0]
            assert not line.endswith(" (required)") or (owner and owner not in known), (part, line)


def test_the_module_that_installs_a_vulkan_driver_stays():
    assert find_spec("embodia.simulators.vulkan")


def test_no_package_takes_the_name_of_a_public_function():
    """Importing such a package would replace the function."""
    assert {module.name for module in pkgutil.iter_modules(embodia.__path__)}.isdisjoint(embodia.__all__)
