"""This module adds the findings that compare episodes to their reports."""

from collections.abc import Mapping, Sequence
from typing import Any

from embodia.datasets import findings
from embodia.datasets.findings import units
from embodia.embodiment import Embodiment
from embodia.tools.inspect.episode_check import EpisodeReport


def add_findings(
    reports: Sequence[EpisodeReport], embodiment: Embodiment, stored: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Compare usable episodes, and return a note for each difference in units.

    For a data set, `stored` holds the rows of meta/episodes. With them, dropped episodes count in what is
    usual, so that dropping the shortest does not make the next look aborted.
    """
    _mark_duplicates(reports)
    lengths = {number: row["length"] for number, row in enumerate(stored)}
    lengths |= {report.number: report.frames for report in reports}
    tasks = {number: "".join(row["tasks"][:1]) for number, row in enumerate(stored)}
    tasks |= {report.number: report.task for report in reports}
    compared = findings.compare(lengths, tasks)
    for report in reports:
        report.findings |= findings.details(compared.get(report.number, ()))

    origins = {number: row.get("source") for number, row in enumerate(stored)}
    sources = [origins.get(report.number) or report.source for report in reports]
    mismatches = units.mismatches(embodiment, sources, [report.bounds for report in reports])
    for mismatch in mismatches:
        for position in mismatch.episodes:
            reports[position].findings.setdefault("other_units", mismatch.detail)
    return [mismatch.note for mismatch in mismatches]


def _mark_duplicates(reports: Sequence[EpisodeReport]) -> None:
    first_with_digest: dict[str | None, int] = {}
    for report in reports:
        original = first_with_digest.setdefault(report.digest, report.number)
        if original != report.number:
            report.findings["duplicate"] = f"of episode {original}"
