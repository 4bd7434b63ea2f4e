"""This module compares what an earlier release stored with what today's readers make of the same files.

It knows nothing of what was once read wrongly, so a data set that was right draws no remark.
"""

import hashlib
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embodia.datasets.card import Card
from embodia.datasets.convert import mapping, staging
from embodia.datasets.convert.ledger import Comparison, IngestTask, Ledger, video_name
from embodia.datasets.convert.sources import Recordings
from embodia.datasets.convert.staging import Staged
from embodia.datasets.episode import BadEpisode, Episode, reading
from embodia.errors import InputError, Unreachable
from embodia.platform.redaction import redacted
from embodia.schema import stable_json
from embodia.stages.ingest import assembling, cards, converting, likeness
from embodia.stages.ingest.workers import check_episodes, worth_reading_again
from embodia.wording import numbered

_LABELS = {
    "task": "the task text",
    "success": "the outcome",
    "keep_ranges": "a keep range",
    "subtasks": "a subtask",
}
_ROUNDING = 1e-5  # as a fraction of a value, and in a value's own unit


@dataclass(frozen=True)
class _Job:
    task: IngestTask
    number: int | None  # None if the episode was set aside


def compare(
    out: Path,
    recordings: Recordings,
    tasks: Sequence[IngestTask],
    stored: Card,
    today: Card,
    workers: int | None,
) -> None:
    """Compare the inherited episodes among `tasks` with their reading by `today`, and note it in the ledger.

    Each is compared once for a card. Of a remote source, a few stand for all.
    """
    ledger = Ledger.read(out)
    numbers = {version: number for number, version in enumerate(ledger.episodes.values())}
    inherited = [task for task in tasks if task.version in ledger.inherited and ledger.is_settled(task)]
    held = [_Job(task, numbers[task.version]) for task in inherited if task.version in numbers]
    set_aside = [_Job(task, None) for task in inherited if task.version not in numbers]
    is_remote = recordings.reader.source.remote
    card_text = stable_json(today, exclude=cards.INCIDENTAL_CARD_KEYS)
    card_hash = hashlib.sha256(card_text.encode()).hexdigest()[:16]
    compared = {version for version, found in ledger.inherited.items() if found and found.card == card_hash}
    sample = worth_reading_again(held, is_remote) + worth_reading_again(set_aside, is_remote)
    jobs = [job for job in sample if job.task.version not in compared]
    if not jobs:
        return
    first_version = next(iter(numbers))
    shape = converting.shape(assembling.read_staged(out, [first_version])[first_version])
    comparer = _Comparer(out, recordings, stored, today, card_hash, shape)
    size = sum(job.task.size for job in jobs)
    found = dict(check_episodes(comparer, jobs, size, workers, crashed=_undecided))
    ledger.but(inherited=ledger.inherited | found).write(out)


def note(out: Path, stored: Card, today: Card, remedy: str) -> str | None:
    """Return a note on how a data set is known to differ from today's reading, or None if it does not.

    `remedy` is a clause that says how to make the data set anew.
    """
    ledger = Ledger.read(out)
    phrases = cards.conflicts(stored, today)
    numbers_by_difference = defaultdict(list)
    refusals = {}
    for number, version in enumerate(ledger.episodes.values()):
        comparison = ledger.inherited.get(version)
        if comparison and number not in ledger.gone:
            for difference in comparison.differences:
                numbers_by_difference[difference].append(number)
            if comparison.refusal:
                refusals[number] = comparison.refusal
    phrases += [
        f"in {numbered('episode', numbers)}, {text}" for text, numbers in numbers_by_difference.items()
    ]
    comparisons = {name: ledger.inherited.get(refusal.version) for name, refusal in ledger.rejected.items()}
    readable = [name for name, comparison in comparisons.items() if comparison and not comparison.refusal]
    if readable:
        phrases.append(f"{len(readable)} that it set aside can be read, the first being {readable[0]}")
    if refusals:
        reason = next(iter(refusals.values())).rstrip(".")
        phrases.append(f"{numbered('episode', [*refusals])} would be set aside ({reason})")
        remedy = f"put the recordings right, and {remedy}"
    if not phrases:
        return None
    return (
        f"An earlier version of Embodia wrote {out}, and it may hold wrong values or lack some. This version "
        f"reads the recordings otherwise: {'; '.join(phrases)}. What is stored is left as it is, so that "
        f"runs on it can resume. To mend it, {remedy}"
    )


def _undecided(job: _Job) -> tuple[str, Comparison | None]:
    return job.task.version, None


@dataclass(frozen=True)
class _Comparer:
    """A comparer is what a worker calls on each job. It returns the episode's version and its comparison."""

    out: Path
    recordings: Recordings
    stored: Card
    today: Card
    card_hash: str  # that of `today`
    shape: dict[str, str]  # that of the data set's episodes

    def __call__(self, job: _Job) -> tuple[str, Comparison | None]:
        version = job.task.version
        differences: tuple[str, ...] = ()
        try:
            with self.recordings.open(job.task.entry) as recording:
                episode = mapping.to_episode(recording, self.today)
                if job.number is None:
                    self._try_to_store(episode)
                else:
                    differences = tuple(self._differences(episode, version, job.number))
        except (Unreachable, assembling.StagedIsGone):
            return _undecided(job)
        except (BadEpisode, InputError) as error:
            return version, Comparison(card=self.card_hash, refusal=redacted(str(error)))
        return version, Comparison(card=self.card_hash, differences=differences)

    def _try_to_store(self, episode: Episode) -> None:
        """Raise `BadEpisode` unless all of an episode's pictures can be read, and it is like the others."""
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary, "episode")
            staging.stage(episode, "", self.today.fps, folder, self.today.encoding)
            summary = staging.read_summary(folder)
        assert summary
        if any(own != self.shape.get(key, own) for key, own in converting.shape(summary).items()):
            raise BadEpisode("it has another shape than the others.")

    def _differences(self, episode: Episode, version: str, number: int) -> Iterator[str]:
        summary = assembling.read_staged(self.out, [version])[version]
        if len(episode) != summary.length:
            yield "the length differs"
            return
        for key, label in _LABELS.items():
            if getattr(episode, key) != getattr(summary, key):
                yield f"{label} differs"
        arrays = assembling.read_arrays(self.out, version)
        for key in self.today.vectors:
            values = episode.columns[key]
            has_same_shape = key in arrays and arrays[key].shape == values.shape
            if has_same_shape and not np.allclose(arrays[key], values, rtol=_ROUNDING, atol=_ROUNDING):
                yield f"the values of {key} differ"
        yield from self._picture_differences(episode, summary, number)

    def _picture_differences(self, episode: Episode, summary: Staged, number: int) -> Iterator[str]:
        """Compare the cameras that both cards have. The cards' own comparison names any others."""
        today_names = {cards.footage(self.today, camera): camera.name for camera in self.today.cameras}
        for camera in self.stored.cameras:
            today_name = today_names.pop(cards.footage(self.stored, camera), None)
            stored = likeness.video_thumbnails(self.out / video_name(camera.name, number), summary.length)
            if today_name is None or not stored:
                continue
            with reading(f"camera {camera.name}"):
                today = likeness.thumbnails(episode.cameras[today_name], summary.length)
            if not likeness.look_alike(stored, today, self.stored):
                yield f"the pictures of {camera.name} differ"
