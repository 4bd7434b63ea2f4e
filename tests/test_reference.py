"""The generated reference, and the site that MkDocs builds."""

import ast
import re

import pytest
import typer
from mkdocs.commands.build import build
from mkdocs.config import load_config

import embodia
from embodia import cli
from scripts.reference import key_pages, keys, pages
from tests.support import ROOT


@pytest.fixture(scope="module")
def described():
    """Every key in the reference, and the schemas that have a section."""
    listed = key_pages.pages()
    places = keys.addresses(listed)
    return [key for page in listed for one in page.sections for key in keys.keys_of(one, places)], places


def test_the_committed_pages_are_what_the_code_gives():
    committed = {file.name: file.read_text() for file in pages.FOLDER.glob("*.md")}
    marked = {name: text for name, text in committed.items() if pages.NOTICE in text}
    generated = pages.generate()
    stale = [name for name in marked | generated if marked.get(name) != generated.get(name)]
    assert not stale, "These pages of docs/reference are out of date. Run `make docs`, and commit them."


def test_every_key_has_a_description(described):
    bare = [f"{key.schema.__name__}.{key.name}" for key in described[0] if not key.description.endswith(".")]
    assert not bare, "Give each of these keys a docstring in full sentences, on the line after it."


def test_every_flag_and_function_has_a_description():
    for name, command in typer.main.get_command(cli.app).commands.items():
        for parameter in command.params:
            assert (parameter.help or "").endswith("."), (name, parameter.name)
            assert parameter.metavar or getattr(parameter, "is_flag", False), (name, parameter.name)
    assert [name for name in embodia.__all__ if not getattr(embodia, name).__doc__] == []


def schemas_that_read_input(file):
    """The classes with which a module reads what users wrote. Stored files are read by other functions."""
    text = file.read_text()
    if not re.search(r"settings\.(load|validate)\(|of_section\(", text):
        return
    for definition in ast.parse(text).body:
        for call in ast.walk(definition):
            if isinstance(call, ast.Call) and re.fullmatch(
                r"settings\.(load|validate)|(settings\.)?of_section", ast.unparse(call.func)
            ):
                names = [argument.id for argument in call.args if isinstance(argument, ast.Name)]
                yield from (name for name in names if re.match("[A-Z][a-z]", name))
                if "cls" in names:
                    yield definition.name


def test_every_schema_that_users_write_is_in_the_reference(described):
    read = {name for file in (ROOT / "src").rglob("*.py") for name in schemas_that_read_input(file)}
    assert read >= {"Recipe", "Suite", "Card", "Pipeline", "LimitSettings", "ClientSettings"}
    missing = read - {schema.__name__ for schema in described[1]}
    assert not missing, "Give each of these a section in scripts/reference/key_pages.py."


def test_the_site_builds_with_no_broken_link_and_loads_nothing_from_elsewhere(tmp_path, caplog):
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path), strict=True))
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    plug_ins = (tmp_path / "contributing/plugins/index.html").read_text()
    assert 'href="../../files/examples/npz_reader.py/"' in plug_ins
    assert "NpzReader" in (tmp_path / "files/examples/npz_reader.py/index.html").read_text()
    for page in tmp_path.rglob("*.html"):
        assert not re.findall(r'<(?:script|link|img)\b[^>]*"(?:https?:)?//[^>]*>', page.read_text()), page
