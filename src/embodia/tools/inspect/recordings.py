"""Checks every episode of a source or a data set, and writes a page. Other outputs are traced instead."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embodia.datasets import dataset, findings, layout
from embodia.datasets.convert import mapping
from embodia.datasets.convert.ledger import IngestTask, finished_source, list_jobs
from embodia.datasets.convert.sources import Recordings, open_source
from embodia.datasets.episode import ACTION, CRASHED, STATE, BadEpisode
from embodia.datasets.recording import Recording
from embodia.datasets.video.preview import Preview
from embodia.datasets.video.sampling import Sample
from embodia.embodiment import columns
from embodia.errors import InputError
from embodia.lineage import tracing
from embodia.platform import progress
from embodia.platform.cluster import forking, stream
from embodia.platform.redaction import redacted
from embodia.platform.storage.files import home, location
from embodia.tools.inspect import web_page

_SHOWN = 4  # the first episodes, which go on the page
_SHOWN_PER_FINDING = 2
_FEW_BYTES = 256 << 20  # are read here before Ray would have started
_RATE_WITHOUT_CARD = 30  # only spaces the frames of a preview


def inspect(
    path: str | Path,
    *,
    card: str | None = None,
    limit: int | None = None,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    if traced := tracing.trace(path):
        if card or limit or out or overrides:
            raise InputError(
                f"{traced['location']} holds no episodes. Leave out --card, --limit, --out and --set."
            )
        return traced
    source = finished_source(path)
    page = location(out or home() / f"inspect/{hashlib.sha256(str(source).encode()).hexdigest()[:12]}.html")
    if out and source.holds(page):
        raise InputError(f"{page} lies inside {source}, which is never written. Choose another path.")
    web_page.check_free(page)
    recordings = open_source(source, card, overrides)
    jobs = list_jobs(recordings, limit)
    exams = _examine_all(recordings, jobs)
    summary = _summary(recordings, exams) | {"kind": "data", "lineage": None}
    if source.may_be_ours and source.exists(layout.SIDE_FILE):
        root = location(source.location)
        summary["lineage"] = {"fingerprint": dataset.fingerprint(root)} | tracing.of_dataset(root)
    shown = [
        exams[n] if n < _SHOWN else Examiner(recordings, len(jobs))((n, jobs[n])) for n in _to_show(exams)
    ]
    previews = [(exams[exam.number], exam.preview) for exam in shown if exam.preview]
    web_page.write(page, summary, previews)
    return summary | {"page": str(page)}


@dataclass
class Exam:
    """What one episode showed."""

    number: int
    source: str
    frames: int = 0
    task: str = ""
    success: bool | None = None
    digest: str | None = None
    skew: float | None = None
    findings: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    streams: dict[str, str] = field(default_factory=dict)
    messages: dict[str, int] = field(default_factory=dict)
    rejection: str | None = None
    preview: Preview | None = None


@dataclass(frozen=True)
class Examiner:
    """What a worker runs. It decodes every picture, so it also finds damage that a copy carries along."""

    recordings: Recordings
    shown: int  # episodes below this number get a preview

    def __call__(self, numbered: tuple[int, IngestTask]) -> Exam:
        number, job = numbered
        exam = Exam(number, job.name, preview=Preview() if number < self.shown else None)
        try:
            with self.recordings.open(job.entry) as recording:
                exam.messages = recording.messages
                exam.streams = recording.describe() if exam.preview else {}
                try:
                    self._check(exam, recording)
                except BadEpisode as error:
                    exam.rejection = redacted(str(error))
                if exam.preview and exam.digest is None:
                    _show_streams(exam.preview, recording)
        except BadEpisode as error:
            exam.rejection = exam.rejection or redacted(str(error))
        return exam

    def _check(self, exam: Exam, recording: Recording) -> None:
        if (card := self.recordings.card) is None:
            return
        episode = mapping.to_episode(recording, card)
        samples = {
            name: Sample(name, len(episode), card.fps, previews=bool(exam.preview))
            for name in episode.cameras
        }
        for name, sample in samples.items():
            sample.take(episode.cameras[name])
        exam.findings = findings.find(episode, {name: s.thumbnails for name, s in samples.items()}, card.fps)
        exam.frames, exam.task, exam.success = len(episode), episode.task, episode.success
        exam.digest, exam.skew, exam.notes = findings.digest(episode), episode.skew, episode.notes
        if exam.preview:
            for name, sample in samples.items():
                exam.preview.add_strip(name, sample.previews)
            for key, parts in ((ACTION, card.action), (STATE, card.state)):
                for part, where in columns(parts):
                    title = f"{key.split('.')[-1]} {part.name}: {part}"
                    exam.preview.add_plot(title, episode.columns[key][:, where], getattr(part, "names", ()))


def _show_streams(preview: Preview, recording: Recording) -> None:
    """As they are stored, where no card applies."""
    for name, values in recording.numbers.items():
        if len(values) > 1:
            preview.add_plot(name, values, recording.labels.get(name, ()))
    for name, footage in recording.pictures.items():
        if len(footage):
            sample = Sample(name, len(footage), _RATE_WITHOUT_CARD, previews=True)
            sample.take(footage)
            preview.add_strip(name, sample.previews)


def _examine_all(recordings: Recordings, jobs: list[IngestTask]) -> list[Exam]:
    examiner, numbered = Examiner(recordings, _SHOWN), list(enumerate(jobs))
    here = sum(job.size for job in jobs) <= _FEW_BYTES or len(jobs) == 1
    spread, exams = forking.map_apart if here else stream.map_stream, []
    with progress.bar("inspect", len(jobs)) as report:
        for exam in spread(examiner, numbered, crashed=_crashed):
            exams.append(exam)
            report(len(exams))
    exams.sort(key=lambda exam: exam.number)
    originals: dict[str, int] = {}
    for exam in exams:
        if exam.digest and originals.setdefault(exam.digest, exam.number) != exam.number:
            exam.findings["duplicate"] = f"of episode {originals[exam.digest]}"
    return exams


def _crashed(numbered: tuple[int, IngestTask]) -> Exam:
    return Exam(numbered[0], numbered[1].name, rejection=CRASHED)


def _to_show(exams: list[Exam]) -> list[int]:
    numbers = {exam.number for exam in exams[:_SHOWN]}
    for name in findings.FINDINGS:
        numbers.update([exam.number for exam in exams if name in exam.findings][:_SHOWN_PER_FINDING])
    return sorted(numbers)


def _counted(values: Iterable[Any]) -> dict[Any, int]:
    return dict(Counter(values).most_common())


def _summary(recordings: Recordings, exams: list[Exam]) -> dict[str, Any]:
    card, usable = recordings.card, [exam for exam in exams if exam.rejection is None]
    messages: Counter[str] = Counter()
    for exam in exams:
        messages.update(exam.messages)
    notes = (
        card.doubts()
        if card
        else ["Without a card, only the streams are listed. `embodia ingest` drafts one."]
    )
    said = _counted(note for exam in usable for note in exam.notes)
    return {
        "source": str(recordings.reader.source),
        "format": recordings.format,
        "episodes": len(usable),
        "frames": sum(exam.frames for exam in usable) if card else None,
        "successes": sum(exam.success is True for exam in usable),
        "failures": sum(exam.success is False for exam in usable),
        "embodiment": card.embodiment.model_dump(mode="json", exclude_none=True) if card else None,
        "tasks": _counted(exam.task for exam in usable if exam.task),
        "streams": next((exam.streams for exam in exams if exam.streams), {}),
        "messages": dict(sorted(messages.items())),
        "worst_skew": max((exam.skew for exam in usable if exam.skew is not None), default=None),
        "findings": [
            {"episode": exam.number, "source": exam.source, "name": name, "detail": detail}
            for exam in usable
            for name, detail in exam.findings.items()
        ],
        "rejected": [{"source": exam.source, "reason": exam.rejection} for exam in exams if exam.rejection],
        "problems": recordings.problems(),
        "notes": notes + [f"In {count} of {len(usable)} episodes: {note}" for note, count in said.items()],
    }
