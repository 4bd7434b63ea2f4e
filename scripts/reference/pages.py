"""This module gathers all generated pages."""

from pathlib import Path

from scripts.reference import commands, key_pages, keys, python

FOLDER = Path(__file__).parents[2] / "docs/reference"
NOTICE = "<!-- `make docs` generates this page from the code, with scripts/reference/. Do not edit it. -->"


def generate() -> dict[str, str]:
    """Return the Markdown of each page, by its file's name."""
    pages = {
        "commands.md": commands.page(),
        **keys.render(key_pages.pages()),
        "python.md": python.functions_page(),
        "plugin-types.md": python.plug_in_types_page(),
    }
    # The notice follows the title, as MkDocs names a page by its first line.
    return {
        name: "\n\n".join([title, NOTICE, *filter(None, blocks)]) + "\n"
        for name, (title, *blocks) in pages.items()
    }
