"""This module writes the page of `inspect`: a single HTML file, with no script and nothing to fetch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from embodia.datasets.findings import episode_list
from embodia.datasets.video.preview import Preview
from embodia.errors import InputError
from embodia.platform import pages
from embodia.platform.storage.blocks import open_seekable
from embodia.tools.inspect.episode_check import EpisodeReport
from embodia.wording import counted

_TEMPLATE = Path(__file__).with_suffix(".html")
_GENERATOR_TAG = b'<meta name="generator" content="embodia inspect">'
_HEAD_BYTES = 200  # the template has the tag within these


def check_free(page: Path) -> None:
    """Refuse to overwrite anything but a page that `inspect` wrote."""
    if page.is_file():
        with open_seekable(page) as file:
            if _GENERATOR_TAG in file.read(_HEAD_BYTES):
                return
    if page.exists():
        raise InputError(f"{page} exists, and `embodia inspect` did not make it. Choose another path.")


def write(page: Path, summary: Mapping[str, Any], previews: Sequence[tuple[EpisodeReport, Preview]]) -> None:
    """Write the summary, and then a section for each previewed episode."""
    try:
        pages.write(page, _TEMPLATE, **summary, previews=previews, episode_list=episode_list, counted=counted)
    except OSError as error:
        raise InputError(
            f"{page} cannot be written ({error.strerror}). Choose another with --out."
        ) from error
