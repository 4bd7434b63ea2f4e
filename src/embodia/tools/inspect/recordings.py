"""This module checks every episode of recordings or of a data set, and sums up what it found.

Any other output, such as a checkpoint, is traced to its sources instead.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from embodia.datasets import findings, layout, meta_files, subtasks
from embodia.datasets.convert.ledger import IngestTask, finished_source, list_tasks
from embodia.datasets.convert.sources import Recordings, open_source
from embodia.datasets.edits import Edits
from embodia.datasets.video.preview import Preview
from embodia.errors import InputError
from embodia.lineage import tracing
from embodia.platform import progress
from embodia.platform.cluster import forking, stream
from embodia.platform.storage import Source
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import home, location
from embodia.stages.ingest.summary import episode_notes
from embodia.tools.inspect import comparisons, web_page
from embodia.tools.inspect.episode_check import EpisodeChecker, EpisodeReport, report_of_crash

_FIRST_EPISODES_SHOWN = 4
_EPISODES_SHOWN_PER_FINDING = 2
_MAX_BYTES_WITHOUT_RAY = 256 << 20  # so few are read here before Ray would have started


def inspect(
    path: str | Path,
    *,
    card: str | None = None,
    limit: int | None = None,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Check the episodes at `path` and write their page to `out`, or trace an output that holds none."""
    traced = tracing.trace(path)
    if traced:
        if card or limit or out or overrides:
            raise InputError(
                f"{traced['location']} holds no episodes. Leave out --card, --limit, --out and --set."
            )
        return traced
    source = finished_source(path)
    page = _page_path(source, out)
    web_page.check_free(page)
    recordings = open_source(source, card, overrides, limit=limit)
    root = location(source.location) if source.may_be_ours else None
    edits = Edits.read(root) if root else Edits()
    dropped = set(edits.having("dropped"))
    numbers = (number for number in count() if number not in dropped)
    episodes = dict(zip(numbers, list_tasks(recordings, limit), strict=False))
    reports = _check_all(recordings, episodes)

    usable = [report for report in reports if report.rejection is None]
    made_by_us = root if root and source.exists(layout.SIDE_FILE) else None
    notes = _notes(recordings, usable)
    if recordings.card:
        stored = _stored_episodes(made_by_us, edits) if made_by_us else []
        notes += comparisons.add_findings(usable, recordings.card.embodiment, stored)
    if dropped:
        notes.append(f"Dropped by edits, and not checked: {findings.episode_list(dropped)}.")
    lineage = _lineage(made_by_us) if made_by_us else None
    summary = _summary(recordings, reports) | {"notes": notes, "kind": "data", "lineage": lineage}
    web_page.write(page, summary, _previews(recordings, episodes, reports))
    return summary | {"page": str(page)}


def _page_path(source: Source, out: str | Path | None) -> Path:
    """Return where the page goes. By default, each source has a file of its own under EMBODIA_HOME."""
    if not out:
        name = hashlib.sha256(str(source).encode()).hexdigest()[:12]
        return location(home() / f"inspect/{name}.html")
    page = location(out)
    if source.holds(page):
        raise InputError(f"{page} lies inside {source}, which is never written. Choose another path.")
    return page


def _lineage(root: Path) -> dict[str, Any]:
    """Return where a data set that Embodia made came from."""
    return {"fingerprint": meta_files.fingerprint(root)} | tracing.of_dataset(root)


def _stored_episodes(root: Path, edits: Edits) -> list[dict[str, Any]]:
    """Return the edited `length` and `tasks` of each episode of a data set, and its `source` if stored."""
    tables = []
    for file in meta_files.episode_files(root):
        with open_seekable(file) as stream, pq.ParquetFile(stream) as table:
            tables.append(table.read(["length", "tasks", "source"], use_threads=False))
    return edits.applied_to(pa.concat_tables(tables)).to_pylist()


def _check_all(recordings: Recordings, episodes: Mapping[int, IngestTask]) -> list[EpisodeReport]:
    """Return a report for each episode, in their order. Only a large source is spread over Ray."""
    checker = EpisodeChecker(recordings, list(episodes)[:_FIRST_EPISODES_SHOWN])
    is_small = (
        sum(episode.size for episode in episodes.values()) <= _MAX_BYTES_WITHOUT_RAY or len(episodes) == 1
    )
    parallel_map = forking.map_forked if is_small else stream.map_stream
    reports = []
    with progress.bar("inspect", len(episodes)) as show_progress:
        for report in parallel_map(checker, list(episodes.items()), crashed=report_of_crash):
            reports.append(report)
            show_progress(len(reports))
    return sorted(reports, key=lambda report: report.number)


def _previews(
    recordings: Recordings, episodes: Mapping[int, IngestTask], reports: Sequence[EpisodeReport]
) -> list[tuple[EpisodeReport, Preview]]:
    """Return the episodes that the page shows. All but the first few are read again for their previews."""
    shown = _numbers_to_show(reports)
    previewing = EpisodeChecker(recordings, shown)
    previews = []
    for report in reports:
        if report.number not in shown:
            continue
        preview = report.preview
        if preview is None and report.rejection is None:
            preview = previewing((report.number, episodes[report.number])).preview
        if preview:
            previews.append((report, preview))
    return previews


def _numbers_to_show(reports: Sequence[EpisodeReport]) -> set[int]:
    """Choose the first episodes, and a few examples of each finding."""
    numbers = {report.number for report in reports[:_FIRST_EPISODES_SHOWN]}
    for name in findings.FINDINGS:
        examples = [report.number for report in reports if name in report.findings]
        numbers.update(examples[:_EPISODES_SHOWN_PER_FINDING])
    return numbers


def _summary(recordings: Recordings, reports: Sequence[EpisodeReport]) -> dict[str, Any]:
    card = recordings.card
    usable = [report for report in reports if report.rejection is None]
    messages: Counter[str] = Counter()
    for report in reports:
        messages.update(report.messages)
    return {
        "source": str(recordings.reader.source),
        "format": recordings.format,
        "episodes": len(usable),
        "frames": sum(report.frames for report in usable) if card else None,
        "successes": len([report for report in usable if report.success is True]),
        "failures": len([report for report in usable if report.success is False]),
        "embodiment": card.embodiment.model_dump(mode="json", exclude_none=True) if card else None,
        "tasks": _most_common_first(report.task for report in usable if report.task),
        "subtasks": subtasks.count_by_credit(report.subtasks for report in usable),
        "streams": next((report.streams for report in reports if report.streams), {}),
        "messages": dict(sorted(messages.items())),
        "worst_skew": max((report.skew for report in usable if report.skew is not None), default=None),
        "findings": [
            {"episode": report.number, "source": report.source, "name": name, "detail": detail}
            for report in usable
            for name, detail in report.findings.items()
        ],
        "rejected": [
            {"source": report.source, "reason": report.rejection} for report in reports if report.rejection
        ],
        "problems": recordings.problems(),
    }


def _notes(recordings: Recordings, usable: Sequence[EpisodeReport]) -> list[str]:
    """Return the card's doubts, and then each note of the episodes with how many have it."""
    if recordings.card:
        card_notes = recordings.card.doubts()
    else:
        card_notes = [
            "Without a card, the streams are only listed and checked for jumps. `embodia ingest` drafts one."
        ]
    counts = _most_common_first(note for report in usable for note in report.notes)
    return card_notes + episode_notes(counts, len(usable))


def _most_common_first(values: Iterable[str]) -> dict[str, int]:
    return dict(Counter(values).most_common())
