"""This module renders the HTML pages, all in one style, and finds a port for those that are served."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Any

import jinja2

from embodia.errors import InputError
from embodia.platform.storage.files import replacing

HOST = "127.0.0.1"


def render(template: Path, /, **values: Any) -> str:
    """Render a Jinja template. Values are escaped, as a user may have written them.

    A template gets the common style with `{% include "page.css" %}`.
    """
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(template.name).render(values)


def write(page: Path, template: Path, /, **values: Any) -> None:
    """Render a Jinja template into the file `page`."""
    text = render(template, **values)
    with replacing(page) as scratch:
        scratch.write_text(text, "utf-8", errors="backslashreplace")  # a file's name may not be Unicode


def listen(port: int | None, usual_port: int) -> socket.socket:
    """Listen on loopback at `port`. Without one, take `usual_port`, or any free port if that is in use.

    A page has a usual port so that an SSH tunnel to it lasts from one command to the next.
    """
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server((HOST, usual_port))
    try:
        return socket.create_server((HOST, port or 0))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"Port {port} cannot be used ({cause}). Choose another with --port.") from error
