"""The policies that are written as plug-ins import only what the manual promises to anyone."""

import ast

import pytest

from tests.released.surface import PLUG_IN_TYPES
from tests.support import ROOT

PLUG_INS = {
    "examples/mlp_policy.py": None,
    "src/embodia/policies/groot": "embodia.policies.groot",
    "src/embodia/policies/rdt": "embodia.policies.rdt",
}  # each file or package, with its own module


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, file
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize(("place", "own"), PLUG_INS.items())
def test_a_plug_in_imports_only_public_names(place, own):
    public = {f"{module}.{name}" for module, names in PLUG_IN_TYPES.items() for name in names.split()}
    files = sorted((ROOT / place).rglob("*.py")) or [ROOT / place]
    ours = {name for file in files for name in imported_names(file) if name.split(".")[0] == "embodia"}
    assert ours & public
    assert {name for name in ours - public if not name.startswith(f"{own}.")} == set()
