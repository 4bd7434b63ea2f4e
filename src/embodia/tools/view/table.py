"""This module searches, filters and sorts the page's table of episodes. It reads no rows and no video."""

from collections import Counter
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import NonNegativeInt

from embodia.datasets import findings
from embodia.datasets.dataset import Dataset
from embodia.datasets.editing import NUMBER_OR_RANGE
from embodia.datasets.edits import Edits, episode_column
from embodia.schema import Schema

ROWS_PER_PAGE = 50
_TASKS_OFFERED = 300  # the most common ones; a search finds the others
_OUTCOMES = {True: "success", False: "failure", None: "unknown"}


class Query(Schema):
    """A query says which episodes the table lists, and in which order."""

    search: str = ""  # part of a task's text, or episodes as in 2,5-7
    task: str | None = None
    outcome: Literal["success", "failure", "unknown"] | None = None
    finding: str | None = None  # one of FINDINGS, or "any"
    status: Literal["kept", "dropped", "trimmed", "held_out", "edited"] | None = None
    sort: Literal["episode", "task", "seconds", "outcome", "findings"] = "episode"
    descending: bool = False
    page: NonNegativeInt = 0


class EpisodeTable:
    """This table has a row for each episode of a data set, as its edits leave it."""

    def __init__(self, recorded: Dataset, edits: Edits) -> None:
        edits.check(recorded.lengths, recorded.root)
        self.edits = edits
        self._is_checked = "findings" in recorded.episodes.column_names
        edited = edits.applied_to(recorded.episodes)
        numbers = np.arange(len(edited))
        frames = edited["length"].to_numpy()
        self._rows = pd.DataFrame(
            {
                "episode": numbers,
                "task": [texts[0] if texts else "" for texts in episode_column(edited, "tasks")],
                "frames": frames,
                "seconds": frames / recorded.embodiment.fps,
                "outcome": [_OUTCOMES.get(value, "unknown") for value in episode_column(edited, "success")],
                "findings": findings.of_table(edited),
                "dropped": np.isin(numbers, edits.having("dropped")),
                "trimmed": np.isin(numbers, edits.having("trim")),
                "held_out": np.isin(numbers, edits.having("held_out")),
                "edited": np.isin(numbers, list(edits.episodes)),
            }
        )
        self._rows["kept"] = ~self._rows["dropped"]

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, episode: int) -> dict[str, Any]:
        """Return one episode's row."""
        return self._rows.iloc[[episode]].to_dict("records")[0]

    def matching(self, query: Query) -> list[int]:
        """Return the numbers of all episodes that a query lists, in its order."""
        rows = self._rows
        if query.search.strip():
            rows = rows[self._is_found(query.search.strip())]
        if query.task is not None:
            rows = rows[rows["task"] == query.task]
        if query.outcome:
            rows = rows[rows["outcome"] == query.outcome]
        if query.status:
            rows = rows[rows[query.status]]
        if query.finding:
            has_it = [
                query.finding in own or (query.finding == "any" and bool(own)) for own in rows["findings"]
            ]
            rows = rows[np.array(has_it, bool)]
        sort_keys = rows[query.sort].map(len) if query.sort == "findings" else rows[query.sort]
        return sort_keys.sort_values(ascending=not query.descending, kind="stable").index.tolist()

    def page(self, query: Query) -> dict[str, Any]:
        """Return one page of a query's rows, with the totals and the values that can be filtered by."""
        matching = self.matching(query)
        page = min(query.page, max(len(matching) - 1, 0) // ROWS_PER_PAGE)
        first = page * ROWS_PER_PAGE
        kept = self._rows[self._rows["kept"]]
        return {
            "rows": self._rows.iloc[matching[first : first + ROWS_PER_PAGE]].to_dict("records"),
            "is_checked": self._is_checked,
            "page": page,
            "first": first,
            "matching": len(matching),
            "kept": len(kept),
            "seconds": float(kept["seconds"].sum()),
            "dropped": len(self._rows) - len(kept),
            "tasks": Counter(self._rows["task"].tolist()).most_common(_TASKS_OFFERED),
            "findings": Counter(name for own in self._rows["findings"] for name in own).most_common(),
        }

    def _is_found(self, search: str) -> pd.Series:
        is_found = self._rows["task"].str.casefold().str.contains(search.casefold(), regex=False)
        for piece in search.split(","):
            match = NUMBER_OR_RANGE.fullmatch(piece.strip())
            if match:
                is_found |= self._rows["episode"].between(
                    int(match["first"]), int(match["last"] or match["first"])
                )
        return is_found
