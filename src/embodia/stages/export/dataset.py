"""This module exports a data set as a plain LeRobot one, in which the edits are carried out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from embodia.checkpoints.resolve import local_path
from embodia.datasets import layout
from embodia.datasets.edits import Edits
from embodia.datasets.meta_files import fingerprint
from embodia.errors import InputError
from embodia.platform.storage.files import location, read_json, write_json
from embodia.platform.storage.output import BOOKKEEPING, writing
from embodia.stages.ingest import Ingest
from embodia.stages.protocol import StageResult

_EXPORTED_FROM = f"{BOOKKEEPING}/export.json"


def is_dataset(name: str | Path) -> bool:
    """Tell whether `name` is a LeRobot data set, and not a policy."""
    path = local_path(str(name))
    return path is not None and (path / layout.INFO).exists()


@dataclass
class ExportDataset:
    """This stage ingests a data set again. Its reader applies the edits, so the copy needs none."""

    dataset: str | Path
    card: str | None = None

    def inputs(self) -> dict[str, Any]:
        root = location(self.dataset)
        return {"data fingerprint": fingerprint(root), "edits": Edits.read(root).digest, "card": self.card}

    def check(self) -> None:
        self._check_edits()
        Ingest(self.dataset, card=self.card).check()

    def run(self, out: str | Path) -> StageResult:
        out = location(out)
        self._check_edits()
        ingest = Ingest(self.dataset, card=self.card)
        ingest.check_output(out)
        self._bind(out)
        result = ingest.run(out)
        if result.summary["rejected"]:
            first = result.summary["rejected"][0]
            raise InputError(
                f"{out} lacks {len(result.summary['rejected'])} of the episodes. The first, "
                f"{first['source']}: {first['reason']} Mend or drop them, and export into a new folder."
            )
        if not result.reused:
            self._copy_held_out_marks(out)
        facts = {key: result.summary[key] for key in ("episodes", "frames", "notes")}
        return StageResult(out, result.reused, {"dataset": str(self.dataset), "out": str(out)} | facts)

    def _check_edits(self) -> None:
        root = location(self.dataset)
        if len(Edits.read(root).having("dropped")) == read_json(root / layout.INFO).get("total_episodes"):
            raise InputError(f"Every episode of {root} is dropped. Restore some with `embodia edit`.")

    def _bind(self, out: Path) -> None:
        """Tie `out` to the data set as it is now, as `ingest` would otherwise keep what was dropped since."""
        if out.is_dir() and (out / _EXPORTED_FROM).exists():
            if read_json(out / _EXPORTED_FROM) != self.inputs():
                raise InputError(
                    f"{out} holds an export of other data, or of other edits. Choose another folder."
                )
        elif out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} exists, and `embodia export` did not make it. Choose a new folder.")
        with writing(out):
            write_json(out / _EXPORTED_FROM, self.inputs())

    def _copy_held_out_marks(self, out: Path) -> None:
        """Mark the same episodes as held out under their new numbers, as LeRobot has no place for that."""
        edits = Edits.read(location(self.dataset))
        dropped = edits.having("dropped")
        marked = np.setdiff1d(edits.having("held_out"), dropped).astype(int)
        if len(marked):
            renumbered = marked - np.searchsorted(sorted(dropped), marked)
            Edits().changed({number: {"held_out": True} for number in renumbered}).write(out)
