"""This MkDocs hook adds the files outside docs/ that the manual links to, such as examples/, to the site.

The pages link to them by relative paths, which work in a checkout. In the site, each becomes a page under
files/, and the links lead there.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).resolve().parents[1]
_DOCS = _ROOT / "docs"
# A block of code is matched too, so that what looks like a link inside it stays as it is.
_CODE_OR_LINK = re.compile(r"^```.*?^```|(?<=\]\()(?!\w+:)(?P<path>[^)#\s]+)", re.DOTALL | re.MULTILINE)
_UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each linked file or folder, and for whatever those pages link to."""
    waiting = [(_DOCS / file.src_uri, file.content_string) for file in files.documentation_pages()]
    added = set()
    while waiting:
        source, text = waiting.pop()
        for target in _outside_targets(source, text) - added:
            added.add(target)
            page = _page(target)
            content = _UNSEARCHED + _with_site_links(page, target)
            uri = _place(target).relative_to(_DOCS).as_posix()
            files.append(File.generated(config, uri, content=content, inclusion=InclusionLevel.NOT_IN_NAV))
            waiting.append((target, page))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point a written page's links at the added pages."""
    return markdown if page.file.generated_by else _with_site_links(markdown, _DOCS / page.file.src_uri)


def _target(source: Path, link: str) -> Path:
    return (source.parent / link).resolve()


def _outside_targets(source: Path, text: str) -> set[Path]:
    """Return what a page links to outside docs/. A broken link is left for MkDocs to report."""
    targets = {_target(source, found["path"]) for found in _CODE_OR_LINK.finditer(text) if found["path"]}
    return {target for target in targets if target.exists() and not target.is_relative_to(_DOCS)}


def _place(path: Path) -> Path:
    """Return where a file of the project lies among the site's sources."""
    if path.is_relative_to(_DOCS):
        return path
    return _DOCS / "files" / path.relative_to(_ROOT).parent / f"{path.name.lstrip('.')}.md"


def _with_site_links(text: str, source: Path) -> str:
    def moved(found: re.Match[str]) -> str:
        if not found["path"]:
            return found[0]
        return os.path.relpath(_place(_target(source, found["path"])), _place(source).parent)

    return _CODE_OR_LINK.sub(moved, text)


def _page(path: Path) -> str:
    """Return the Markdown that shows a file, or lists a folder."""
    title = f"# {path.relative_to(_ROOT)}"
    if path.is_dir():
        names = sorted(child.name for child in path.iterdir() if not child.name.startswith((".", "_")))
        return "\n".join([f"{title}/", "", *(f"- [{name}]({path.name}/{name})" for name in names)])
    if path.suffix == ".md":
        return path.read_text()
    return f"{title}\n\n```{path.suffix.removeprefix('.')}\n{path.read_text(errors='replace')}```"
