"""This module checks every episode of recordings or of a data set, and sums up what it found.

Any other output, such as a checkpoint, is traced to its sources instead.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from embodia.datasets import dataset, findings, layout
from embodia.datasets.convert.ledger import IngestTask, finished_source, list_tasks
from embodia.datasets.convert.sources import Recordings, open_source
from embodia.datasets.video.preview import Preview
from embodia.errors import InputError
from embodia.lineage import tracing
from embodia.platform import progress
from embodia.platform.cluster import forking, stream
from embodia.platform.storage import Source
from embodia.platform.storage.files import home, location
from embodia.tools.inspect import web_page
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
    recordings = open_source(source, card, overrides)
    episodes = list_tasks(recordings, limit)
    reports = _check_all(recordings, episodes)
    summary = _summary(recordings, reports) | {"kind": "data", "lineage": _lineage(source)}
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


def _lineage(source: Source) -> dict[str, Any] | None:
    """Return where a data set came from, if Embodia made it."""
    if not (source.may_be_ours and source.exists(layout.SIDE_FILE)):
        return None
    root = location(source.location)
    return {"fingerprint": dataset.fingerprint(root)} | tracing.of_dataset(root)


def _check_all(recordings: Recordings, episodes: Sequence[IngestTask]) -> list[EpisodeReport]:
    """Return a report for each episode, in their order. Only a large source is spread over Ray."""
    checker = EpisodeChecker(recordings, _FIRST_EPISODES_SHOWN)
    is_small = sum(episode.size for episode in episodes) <= _MAX_BYTES_WITHOUT_RAY or len(episodes) == 1
    parallel_map = forking.map_forked if is_small else stream.map_stream
    reports = []
    with progress.bar("inspect", len(episodes)) as show_progress:
        for report in parallel_map(checker, list(enumerate(episodes)), crashed=report_of_crash):
            reports.append(report)
            show_progress(len(reports))
    reports.sort(key=lambda report: report.number)
    _mark_duplicates(reports)
    return reports


def _mark_duplicates(reports: Sequence[EpisodeReport]) -> None:
    first_with_digest: dict[str, int] = {}
    for report in reports:
        if not report.digest:
            continue
        original = first_with_digest.setdefault(report.digest, report.number)
        if original != report.number:
            report.findings["duplicate"] = f"of episode {original}"


def _previews(
    recordings: Recordings, episodes: Sequence[IngestTask], reports: Sequence[EpisodeReport]
) -> list[tuple[EpisodeReport, Preview]]:
    """Return the episodes that the page shows. All but the first few are read again for their previews."""
    always_previewing = EpisodeChecker(recordings, len(episodes))
    previews = []
    for number in _numbers_to_show(reports):
        if number < _FIRST_EPISODES_SHOWN:
            preview = reports[number].preview
        else:
            preview = always_previewing((number, episodes[number])).preview
        if preview:
            previews.append((reports[number], preview))
    return previews


def _numbers_to_show(reports: Sequence[EpisodeReport]) -> list[int]:
    """Choose the first episodes, and a few examples of each finding."""
    numbers = {report.number for report in reports[:_FIRST_EPISODES_SHOWN]}
    for name in findings.FINDINGS:
        examples = [report.number for report in reports if name in report.findings]
        numbers.update(examples[:_EPISODES_SHOWN_PER_FINDING])
    return sorted(numbers)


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
        "notes": _notes(recordings, usable),
    }


def _notes(recordings: Recordings, usable: Sequence[EpisodeReport]) -> list[str]:
    """Return the card's doubts, and then each note of the episodes with how many have it."""
    if recordings.card:
        card_notes = recordings.card.doubts()
    else:
        card_notes = ["Without a card, only the streams are listed. `embodia ingest` drafts one."]
    counts = _most_common_first(note for report in usable for note in report.notes)
    return card_notes + [f"In {count} of {len(usable)} episodes: {note}" for note, count in counts.items()]


def _most_common_first(values: Iterable[str]) -> dict[str, int]:
    return dict(Counter(values).most_common())
