"""This MkDocs hook ranks pages in the site's search. Front matter could too, but GitHub would show it."""

from mkdocs.structure.pages import Page

# The plug-in types mention nearly every term, and few readers look for them.
_WEIGHTS = {"reference/plugin-types.md": 0.2}


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Give a page its weight, and leave its text as it is."""
    if page.file.src_uri in _WEIGHTS:
        page.meta["search"] = {"boost": _WEIGHTS[page.file.src_uri]}
    return markdown
