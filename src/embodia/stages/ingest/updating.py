"""This module brings a data set up to date with one source: it mends, converts, describes and compares."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from embodia.datasets.card import Card
from embodia.datasets.convert.ledger import IngestTask, Ledger
from embodia.datasets.convert.sources import Recordings
from embodia.datasets.meta_files import fingerprint
from embodia.errors import InputError
from embodia.platform import tracking
from embodia.platform.storage import Source
from embodia.stages.ingest import (
    assembling,
    cards,
    comparing,
    converting,
    describing,
    listing,
    tables,
    videos,
)
from embodia.stages.ingest.converting import Converter
from embodia.stages.ingest.summary import summarise


@dataclass
class Update:
    """An update holds the steps that `ingest` takes on the locked folder `out`, and what came of them."""

    out: Path
    recordings: Recordings  # with the card that the folder is bound to
    tasks: Sequence[IngestTask]
    workers: int | None
    notes: list[str] = field(default_factory=list)
    has_written: bool = False  # whether a table or a video has changed
    failure: str | None = None  # names a video that cannot be mended
    _outside_change: str | None = None  # names a change that assembly would undo

    @property
    def card(self) -> Card:
        """The card that the episodes are converted with."""
        assert self.recordings.card
        return self.recordings.card

    @property
    def _converter(self) -> Converter:
        return converting.Converter(self.recordings, self.card, self.out)

    def check_tables(self) -> None:
        """Mend the damaged tables of a finished data set, and note what other programs have changed."""
        if not assembling.is_finished(self.out):
            return
        with suppress(assembling.StagedIsGone):  # the data set is of use without them, until it must change
            review = tables.review(self.out, Ledger.read(self.out), self.card)
            self.notes += review.notes
            self.has_written |= review.mended
            if review.outside_changes:
                self._outside_change = review.explain(self.out)
                self.notes.append(self._outside_change)

    def convert(self, strict: bool) -> None:
        """Convert the new and changed episodes and assemble the data set, as one run in MLflow."""
        out = self.out
        converter = self._converter
        ledger = Ledger.read(out)
        ledger = ledger.but(sources=ledger.sources | {converter.source: self.recordings.task})
        missing = converter.unsettled(self.tasks, ledger)
        if strict:
            settled = {task.name for task in self.tasks} - {task.name for task in missing}
            converting.refuse_any({name: one for name, one in ledger.rejected.items() if name in settled})
        if not missing and assembling.is_finished(out):
            converting.drop_deleted(converter, self.tasks, ledger)
            return
        self._refuse_to_undo()
        parameters = cards.request(self.card) | {"source": converter.source, "task": self.recordings.task}
        with tracking.run("ingest", parameters | {"out": out}) as run:
            spread = partial(converting.spread, workers=self.workers)
            self.notes += converting.convert(converter, self.tasks, ledger, spread, strict)
            summary = summarise(out)
            counts = {key: summary[key] for key in ("episodes", "frames")}
            record = {"location": str(out), "fingerprint": fingerprint(out), "sources": [*ledger.sources]}
            run.log_dataset(record | counts, "output")
            run.log_metrics([(0, counts | {"rejected": len(summary["rejected"])})])
        self.has_written = True

    def check_videos(self) -> None:
        """Make the damaged videos again, from whichever source each came."""
        with suppress(assembling.StagedIsGone):
            review = videos.review(self.out, Ledger.read(self.out), self.card, self._open, self.workers)
            self.notes += review.notes
            self.has_written |= review.mended
            self.failure = review.failure

    def describe(self, card: Card) -> None:
        """Apply a card that gives the same values."""
        self._refuse_to_undo()
        describing.apply(self.out, self.card, card)
        self.has_written = True
        self.notes.append(
            "The new card is applied, and no number, picture or edit has changed. The data set has a new "
            "fingerprint, so runs in progress cannot resume on it. Start a new run from one with --model."
        )

    def compare(self, today: Card, remedy: str) -> None:
        """Note how what an earlier release stored differs from a new ingest with the card `today`."""
        ledger = Ledger.read(self.out)
        if not ledger.inherited:
            return
        stored = cards.stored_card(self.out) or self.card
        compare = partial(comparing.compare, self.out, stored=stored, today=today, workers=self.workers)
        versions = list(ledger.episodes.values())
        uncompared = {version for version, comparison in ledger.inherited.items() if comparison is None}
        with suppress(assembling.StagedIsGone):
            compare(self.recordings, self.tasks)
        for source in ledger.sources.keys() - {self._converter.source}:
            is_due = any(versions[number] in uncompared for number in ledger.held_from(source).values())
            if is_due and "://" not in source:  # a remote one is compared when its own command is repeated
                with suppress(InputError):  # it need not be there any more
                    converter, tasks = self._open(source)
                    compare(converter.recordings, tasks)
        note = comparing.note(self.out, stored, today, remedy)
        if note:
            self.notes.append(note)

    def _open(self, source: str) -> tuple[Converter, Sequence[IngestTask]]:
        """Return the converter and the tasks of one of the data set's sources."""
        if source == self._converter.source:
            return self._converter, self.tasks
        ledger = Ledger.read(self.out)
        recordings = listing.open_with(Source(source), self.card, ledger.sources[source])
        return converting.Converter(recordings, self.card, self.out), listing.known_tasks(recordings, ledger)

    def _refuse_to_undo(self) -> None:
        if self._outside_change:
            raise InputError(self._outside_change)
