"""This module holds the ingest stage, which turns recordings into a LeRobot v3 data set."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from embodia.datasets import layout
from embodia.datasets.card import Card
from embodia.datasets.convert import draft
from embodia.datasets.convert.ledger import IngestTask, Ledger, finished_source, list_tasks
from embodia.datasets.convert.sources import Recordings, open_source
from embodia.datasets.dataset import fingerprint
from embodia.datasets.layout import SideFile
from embodia.errors import InputError
from embodia.platform import tracking
from embodia.platform.storage import Source
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import is_remote, location, read_json, read_stored
from embodia.platform.storage.output import claim, writing
from embodia.schema import stable_dump
from embodia.stages.ingest import converting
from embodia.stages.protocol import StageResult

# These keys of a card change no value in the data set, or are accounted for in each episode's version.
INCIDENTAL_CARD_KEYS = ("assumed", "droid_labels")


class NeedsCard(InputError):
    """The recordings do not say what their streams mean, and no card was given."""


@dataclass
class Ingest:
    """This stage converts the episodes of a source. `overrides` holds keys of the card."""

    source: str | Path
    card: str | None = None
    task: str | None = None
    fps: float | None = None
    limit: int | None = None
    strict: bool = False
    append: bool = False
    workers: int | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def inputs(self) -> dict[str, Any]:
        return {"card": stable_dump(self.resolved_card, exclude=INCIDENTAL_CARD_KEYS)}

    def check(self) -> None:
        self.inputs()
        assert self.episodes  # listing them refuses a source that has none

    def run(self, out: str | Path) -> StageResult:
        out = location(out)
        self.check_output(out)
        with writing(out):
            try:
                self.check()
            except NeedsCard:
                raise draft.ask_for_card(self.recordings, _draft_path(out), self.fps) from None
            with claim(out, "ingest", self.inputs()) as out:
                ledger = self._add_source(Ledger.read(out), out)
                missing = [episode for episode in self.episodes if not ledger.is_settled(episode)]
                reused = not missing and (out / layout.INFO).exists()
                if self.strict:
                    self._refuse_earlier_rejections(ledger)
                if not reused:
                    self._convert(missing, ledger, out)
                return StageResult(out, reused, _summary(out))

    def check_output(self, out: Path) -> None:
        """Refuse an output folder that would write into the recordings."""
        if self._source.holds(out):
            raise InputError(
                f"{out} lies inside the source, which is never written. Choose a folder outside it."
            )

    @cached_property
    def recordings(self) -> Recordings:
        """The source, opened with its reader and its card."""
        overrides = {**self.overrides, "fps": self.fps} if self.fps else self.overrides
        return open_source(self._source, self.card, overrides, self.task)

    @cached_property
    def episodes(self) -> list[IngestTask]:
        """The source's episodes, up to `limit`."""
        return list_tasks(self.recordings, self.limit)

    @property
    def resolved_card(self) -> Card:
        """The card that was given or worked out from the files, with the overrides."""
        if self.recordings.card is None:
            raise NeedsCard(f"{self._source} does not say which streams are the action and the state.")
        return self.recordings.card

    @cached_property
    def _source(self) -> Source:
        return finished_source(self.source)

    def _refuse_earlier_rejections(self, ledger: Ledger) -> None:
        """Fail, for --strict, at an episode that an earlier run set aside and that has not changed since."""
        unchanged = {episode.name for episode in self.episodes if ledger.is_settled(episode)}
        refusals = {name: refusal for name, refusal in ledger.rejected.items() if name in unchanged}
        converting.refuse_any(refusals)

    def _convert(self, missing: list[IngestTask], ledger: Ledger, out: Path) -> None:
        """Convert the missing episodes and assemble the data set, as one run in MLflow."""
        parameters = self.inputs() | {"source": str(self._source), "task": self.task, "out": out}
        with tracking.run("ingest", parameters) as run:
            converter = converting.Converter(self.recordings, self.resolved_card, out)
            spread = partial(converting.spread, workers=self.workers)
            converting.convert(converter, missing, ledger, spread, self.strict)
            summary = _summary(out)
            counts = {key: summary[key] for key in ("episodes", "frames")}
            record = {"location": str(out), "fingerprint": fingerprint(out), "sources": [*ledger.sources]}
            run.log_dataset(record | counts, "output")
            run.log_metrics([(0, counts | {"rejected": len(summary["rejected"])})])

    def _add_source(self, ledger: Ledger, out: Path) -> Ledger:
        """Return the folder's ledger with this source in it, or refuse if the folder holds other work."""
        source = str(self.recordings.reader.source)
        if ledger.sources and source not in ledger.sources and not self.append:
            raise InputError(
                f"{out} holds other work: the episodes of {next(iter(ledger.sources))}. "
                "Add --append to put these after them, or choose another folder."
            )
        if self.limit and list(ledger.sources) == [source] and len(ledger.episodes) > self.limit:
            raise InputError(
                f"{out} holds {len(ledger.episodes)} episodes already. Choose another folder for fewer."
            )
        earlier_task = ledger.sources.get(source)
        if earlier_task and earlier_task != self.recordings.task:
            raise InputError(
                f"{out} holds other work: its --task was '{earlier_task}'. Repeat that, or choose another "
                "folder."
            )
        return ledger.model_copy(update={"sources": ledger.sources | {source: self.recordings.task}})


def _draft_path(out: Path) -> Path:
    """Return a place for a draft card on this machine, where it can be edited."""
    return (Path.cwd() if is_remote(out) else out.parent) / f"{out.name}.card.yaml"


def _summary(out: Path) -> dict[str, Any]:
    """Sum up a finished data set from its files, so that a repeat reports the same as the first run."""
    info = read_json(out / layout.INFO)
    side_file = read_stored(out / layout.SIDE_FILE, SideFile)
    with open_seekable(out / layout.EPISODES.format(chunk_index=0, file_index=0)) as file:
        episodes = pq.ParquetFile(file).read(["findings", "skew"], use_threads=False)
    total = info["total_episodes"]
    card_notes = side_file.card.doubts() if side_file.card else []
    episode_notes = [f"In {count} of {total} episodes: {note}" for note, count in side_file.notes.items()]
    return {
        "episodes": total,
        "frames": info["total_frames"],
        "rejected": [rejection.model_dump() for rejection in side_file.rejected],
        "findings": dict(Counter(name for names in episodes["findings"].to_pylist() for name in names)),
        "worst_skew": max(episodes["skew"].drop_null().to_pylist(), default=None),
        "notes": card_notes + episode_notes,
    }
