"""This module tells names on the Hugging Face hub from paths, and downloads models from it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from embodia.errors import InputError


def has_hub_form(name: str) -> bool:
    """Tell whether `name` has the form OWNER/NAME."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def is_hub_name(name: str, folder: Path = Path()) -> bool:
    """Tell whether `name` has the form OWNER/NAME and is not a path that exists under `folder`.

    A folder that only shares the owner's name, such as a clone called `lerobot`, hides nothing on the hub.
    """
    return has_hub_form(name) and not (folder / name).exists()


def download(name: str, revision: str | None = None, files: Sequence[str] | None = None) -> Path:
    """Fetch the files of a model that match `files`, or all of them, and return their folder.

    The folder is named after the commit. The hub's cache locks each file, so a node's ranks fetch it once.
    """
    from huggingface_hub import snapshot_download

    patterns = list(files) if files else None
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's errors share no base with its HTTP client's
        cause = type(error).__name__
        if isinstance(error, OSError) and error.errno:
            cause = os.strerror(error.errno)
        raise InputError(
            f"{name} does not exist here, and could not be fetched from the hub ({cause}). "
            "Check the path, or the name and the network; a gated model needs `hf auth login`."
        ) from error
