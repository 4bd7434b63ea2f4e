"""This module holds the eval stage for a table of trials, whose outcomes were noted elsewhere."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from embodia.errors import InputError
from embodia.eval import trial_table
from embodia.eval.trials import TrialVerdict, judge_trials
from embodia.platform.storage import stand_ins
from embodia.platform.storage.files import existing, location
from embodia.platform.storage.output import claim
from embodia.stages.evaluate import publishing
from embodia.stages.protocol import StageResult

_LARGEST_TABLE = 2**24  # bytes


@dataclass
class EvaluateTrials:
    """This stage ranks the policies that a CSV table names, by the outcomes that it gives."""

    table: str | Path

    def inputs(self) -> dict[str, Any]:
        """A repeat may find more trials in the table, or mended ones."""
        return {"trials": location(self.table)}

    def check(self) -> None:
        _ = self._verdict

    def run(self, out: str | Path) -> StageResult:
        self.check()
        with claim(out, "eval", self.inputs()) as out:
            is_new = publishing.publish_trials(self._verdict, out)
        return StageResult(out, not is_new, self._verdict.model_dump(mode="json"))

    @cached_property
    def _verdict(self) -> TrialVerdict:
        path = existing(self.table, "a CSV table of trials")
        try:
            with path.open("rb") as file:
                data = file.read(_LARGEST_TABLE + 1)
        except OSError as error:
            cause = error.strerror or error
            raise InputError(f"{path} cannot be read ({cause}). Give a CSV table of trials.") from error
        if len(data) > _LARGEST_TABLE:
            raise InputError(f"{path} is too large for a table of trials. Give a CSV with a row for each.")
        stand_ins.refuse(str(path), data[: stand_ins.HEAD_BYTES])
        trials, notes = trial_table.read(data, str(path))
        return judge_trials(trials, str(path), hashlib.sha256(data).hexdigest(), notes)
