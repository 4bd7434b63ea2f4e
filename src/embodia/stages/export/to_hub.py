"""This module exports a policy or a data set to a repository on the Hugging Face Hub, with a card."""

import hashlib
import json
from pathlib import Path
from typing import Any

from embodia.datasets import layout
from embodia.errors import InputError
from embodia.platform import progress
from embodia.platform.storage import hub_upload
from embodia.platform.storage.files import home, remove
from embodia.platform.storage.hub import has_hub_form
from embodia.policies import Exported
from embodia.stages.export import hub_cards
from embodia.stages.export.dataset import ExportDataset
from embodia.stages.export.policy import Export

_SCHEME = "hf://"
_LEROBOT_TAG = "v3.0"  # LeRobot downloads the revision that is named after its format


def is_hub_address(out: str | Path) -> bool:
    """Tell whether an export's output names a repository on the hub."""
    return str(out).startswith("hf:/")  # a `Path` has merged the two slashes


def export_to_hub(stage: Export | ExportDataset, address: str | Path, public: bool) -> dict[str, Any]:
    """Export into the cache, upload that, and return the summary. The repository is checked first."""
    is_data = isinstance(stage, ExportDataset)
    prefix = f"{_SCHEME}datasets/" if is_data else _SCHEME
    name = str(address).removeprefix(prefix).rstrip("/")
    if not has_hub_form(name) or name.startswith("datasets/"):
        kind = "A data set" if is_data else "A policy"
        raise InputError(f"{address} is no place for this export. {kind} goes to {prefix}OWNER/NAME.")
    stage.check()
    repository = hub_upload.Repository(name, "dataset" if is_data else "model")
    repository.prepare(public, our_file=layout.SIDE_FILE if is_data else Exported.FILE)

    # The folder outlasts a failed upload, so that a repeat has only to send what is missing.
    request = json.dumps([name, stage.inputs()])
    folder = home() / "cache/exports" / hashlib.sha256(request.encode()).hexdigest()[:16]
    summary = stage.run(folder).summary
    card = hub_cards.of_dataset(folder, name) if is_data else hub_cards.of_policy(folder, name, summary["to"])
    (folder / "README.md").write_text(card, "utf-8", errors="backslashreplace")
    progress.say(f"Uploading to {repository.url}")
    repository.replace_files(folder, tag=_LEROBOT_TAG if is_data else None)
    remove(folder)
    return summary | {"out": f"{prefix}{name}", "url": repository.url, "private": not public}
