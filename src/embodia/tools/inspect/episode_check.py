"""This module checks a single episode for `inspect`, and draws its preview."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from embodia.datasets import findings
from embodia.datasets.card import Card
from embodia.datasets.convert import mapping
from embodia.datasets.convert.ledger import IngestTask
from embodia.datasets.convert.sources import Recordings
from embodia.datasets.episode import ACTION, CRASHED, STATE, BadEpisode, Episode
from embodia.datasets.findings import jumps, units
from embodia.datasets.recording import Recording
from embodia.datasets.subtasks import Subtasks
from embodia.datasets.video.preview import Preview
from embodia.datasets.video.sampling import PictureSample
from embodia.embodiment import columns
from embodia.platform.redaction import redacted

_FPS_WITHOUT_CARD = 30  # only spaces the frames of a preview


@dataclass
class EpisodeReport:
    """A report holds what the check of one episode found."""

    number: int  # of the episode in its source, from 0. It counts the episodes that an edit dropped
    source: str
    frames: int = 0
    task: str = ""
    subtasks: Subtasks = ()
    success: bool | None = None
    digest: str | None = None  # equal for duplicates; None unless a card was applied
    skew: float | None = None  # seconds
    findings: dict[str, str] = field(default_factory=dict)  # details, by the finding's name
    bounds: units.Bounds = field(default_factory=dict)  # for comparing units
    notes: tuple[str, ...] = ()
    streams: dict[str, str] = field(default_factory=dict)  # described only with a preview
    messages: dict[str, int] = field(default_factory=dict)  # counts, by topic
    rejection: str | None = None  # why the episode cannot be used
    preview: Preview | None = None


@dataclass(frozen=True)
class EpisodeChecker:
    """A checker is what a worker calls on each episode.

    It decodes every picture, so it also finds damage that copying a video would carry along.
    """

    recordings: Recordings
    previewed: Container[int]  # the numbers of the episodes that get a preview

    def __call__(self, numbered: tuple[int, IngestTask]) -> EpisodeReport:
        number, episode = numbered
        preview = Preview() if number in self.previewed else None
        report = EpisodeReport(number, episode.name, preview=preview)
        try:
            with self.recordings.open(episode.entry) as recording:
                self._check(report, recording)
        except BadEpisode as error:
            report.rejection = report.rejection or redacted(str(error))
        return report

    def _check(self, report: EpisodeReport, recording: Recording) -> None:
        """Fill in the report. Where the card is missing or does not fit, the preview shows raw streams."""
        report.messages = recording.messages
        if report.preview:
            report.streams = recording.describe()
        try:
            if self.recordings.card is None:
                _check_raw_streams(report, recording)
            else:
                _check_with_card(report, recording, self.recordings.card)
        except BadEpisode as error:
            report.rejection = redacted(str(error))
        if report.preview and report.digest is None:
            _preview_raw_streams(report.preview, recording)


def report_of_crash(numbered: tuple[int, IngestTask]) -> EpisodeReport:
    """Return the report of an episode that crashed the process which read it."""
    number, episode = numbered
    return EpisodeReport(number, episode.name, rejection=CRASHED)


def _check_raw_streams(report: EpisodeReport, recording: Recording) -> None:
    """Look for jumps, which is the one check that needs no card."""
    found: list[findings.Finding] = []
    for name, values in recording.numbers.items():
        found += jumps.in_stream(name, values, recording.labels.get(name, ()))
    report.findings = findings.details(found)


def _check_with_card(report: EpisodeReport, recording: Recording, card: Card) -> None:
    episode = mapping.to_episode(recording, card)
    samples = {
        camera: PictureSample(camera, len(episode), card.fps, previews=bool(report.preview))
        for camera in episode.cameras
    }
    for camera, sample in samples.items():
        sample.take(episode.cameras[camera])
    thumbnails = {camera: sample.thumbnails for camera, sample in samples.items()}
    report.findings = findings.find(episode, thumbnails, card.fps)
    report.frames = len(episode)
    report.task = episode.task
    report.subtasks = episode.subtasks
    report.success = episode.success
    report.digest = findings.digest(episode)
    report.bounds = units.bounds(episode.columns)
    report.skew = episode.skew
    report.notes = episode.notes
    if report.preview:
        _preview_episode(report.preview, episode, samples, card)


def _preview_episode(
    preview: Preview, episode: Episode, samples: Mapping[str, PictureSample], card: Card
) -> None:
    """Add a strip for each camera, and a plot for each part of the action and of the state."""
    for camera, sample in samples.items():
        preview.add_strip(camera, sample.previews)
    for key, parts in ((ACTION, card.action), (STATE, card.state)):
        for part, part_columns in columns(parts):
            title = f"{key.split('.')[-1]} {part.name}: {part}"
            preview.add_plot(title, episode.columns[key][:, part_columns], getattr(part, "names", ()))


def _preview_raw_streams(preview: Preview, recording: Recording) -> None:
    """Add a plot or a strip for each stream, as it is stored."""
    for name, values in recording.numbers.items():
        if len(values) > 1:
            preview.add_plot(name, values, recording.labels.get(name, ()))
    for name, footage in recording.pictures.items():
        if len(footage):
            sample = PictureSample(name, len(footage), _FPS_WITHOUT_CARD, previews=True)
            sample.take(footage)
            preview.add_strip(name, sample.previews)
