"""The page that `inspect` writes: one file, with no script and nothing to fetch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from embodia.datasets.video.preview import Preview
from embodia.errors import InputError
from embodia.platform import pages
from embodia.platform.storage.blocks import open_seekable

_TEMPLATE = Path(__file__).with_suffix(".html")
_MARK = b'<meta name="generator" content="embodia inspect">'


def check_free(page: Path) -> None:
    if page.is_file():
        with open_seekable(page) as file:
            if _MARK in file.read(200):
                return
    if page.exists():
        raise InputError(f"{page} exists, and `embodia inspect` did not make it. Choose another path.")


def write(page: Path, summary: Mapping[str, Any], previews: Sequence[tuple[Any, Preview]]) -> None:
    try:
        pages.write(page, _TEMPLATE, **summary, previews=previews)
    except OSError as error:
        raise InputError(
            f"{page} cannot be written ({error.strerror}). Choose another with --out."
        ) from error
