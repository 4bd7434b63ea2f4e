"""This module writes the HTML pages that commands leave in their output folders."""

from pathlib import Path
from typing import Any

import jinja2

from embodia.platform.storage.files import replacing


def write(page: Path, template: Path, /, **values: Any) -> None:
    """Render a Jinja template into the file `page`. Values are escaped, as a user may have written them."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    text = environment.from_string(template.read_text("utf-8")).render(values)
    with replacing(page) as scratch:
        scratch.write_text(text, "utf-8", errors="backslashreplace")  # a file's name may not be Unicode
