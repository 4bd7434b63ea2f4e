"""A job's data sets: found where they lie, or recorded and ingested."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embodia import simulators
from embodia.datasets import layout
from embodia.datasets.card import load_card
from embodia.datasets.convert import draft
from embodia.datasets.convert.ledger import Ledger
from embodia.datasets.convert.sources import Recordings
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import CRASHED
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.pipeline import carry, fingerprints, placeholder
from embodia.pipeline.folders import Folder
from embodia.pipeline.stages import Stages
from embodia.pipeline.sweep import Variant, stage_name
from embodia.platform import progress
from embodia.platform.storage.output import BOOKKEEPING
from embodia.schema import stable_json
from embodia.stages.ingest.stage import INCIDENTAL_CARD_KEYS, Ingest, NeedsCard
from embodia.stages.protocol import Stage
from embodia.stages.record import RecordExpert, RecordReplays

_FORMAT = layout.SideFile.model_fields["version"].default
_TRIES = 3


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    fingerprint: str
    exists: bool = True  # or else a stand-in shows its shape


def prepare(stages: Stages, variants: Sequence[Variant]) -> list[list[Prepared]]:
    """Each variant's data sets. One that several share is looked at once."""
    known: dict[str, Prepared] = {}
    found: list[dict[str, Prepared]] = [{} for _ in variants]
    for variant, its in zip(variants, found, strict=True):
        for name, data in variant.pipeline.data.items():
            replayed = its[data.replay] if data.replay else None
            key = repr((name, data.model_dump(exclude={"weight"}), replayed and replayed.fingerprint))
            if key not in known:
                with variant.keys.blaming(f"data.{name}"):
                    known[key] = _Preparation(stages, variant, name).run(replayed)
            its[name] = known[key]
    return [list(its.values()) for its in found]


class _Preparation:
    def __init__(self, stages: Stages, variant: Variant, name: str) -> None:
        self.stages, self.variant, self.name, self.data = stages, variant, name, variant.pipeline.data[name]
        self.overrides = variant.keys.under(f"data.{name}.set")

    def run(self, replayed: Prepared | None) -> Prepared:
        data = self.data
        if data.dataset:
            card = load_card(data.card).overridden(self.overrides) if data.card else None
            return _opened(Dataset(data.dataset, card, self.name))
        if data.record:
            return self._recorded(data.record, replayed)
        assert data.source
        return self._ingested(data.source)

    def _stage(self, stage: str, *keys: str) -> str:
        """Its name tells what sets it apart from the job's other stages of its kind."""
        label = self.variant.label(*(f"data.{self.name}.{key}" for key in keys))
        return stage_name(stage, self.name * (len(self.variant.pipeline.data) > 1), label)

    def _recorded(self, task: str, replayed: Prepared | None) -> Prepared:
        episodes, seed, keys = self.data.episodes, self.data.seed, ("record", "episodes", "seed", "replay")
        inputs = {
            "task": task,
            "episodes": episodes,
            "seed": seed,
            "replay": replayed and replayed.fingerprint,
        }
        folder = self.stages.folders.take(name := self._stage("record", *keys), "record", inputs)
        done = folder.has_finished() and any(entry.name != BOOKKEEPING for entry in folder.path.iterdir())
        stage: Stage
        if replayed:
            stage = RecordReplays(task, replayed.dataset.root if replayed.exists else None, episodes, seed)
        else:
            stage = RecordExpert(task, episodes or 0, seed)
        if not done:
            stage.check()
        if self.stages.run(name, folder, done, lambda: stage.run(folder.path)):
            return self._ingested(folder.path)
        inputs = {"files": folder.path.name, "limit": self.data.limit}
        to_come = self.stages.folders.take(self._ingest_name, "ingest", inputs)
        to_come.reason = ""
        self.stages.run(self._ingest_name, to_come, False, lambda: None)
        with closing(simulators.create(task)) as simulator:
            return self._to_come(to_come, simulator.embodiment, {})

    @property
    def _ingest_name(self) -> str:
        return self._stage("ingest", *(key for key in type(self.data).model_fields if key != "weight"))

    def _ingested(self, location: str | Path) -> Prepared:
        data = self.data
        folders = self.stages.folders
        stage = Ingest(location, card=data.card, task=data.task, limit=data.limit, overrides=self.overrides)
        stage.check_output(self.stages.out)
        try:
            stage.check()
        except NeedsCard as error:
            raise self._ask_for_card(stage.recordings, error) from None
        recordings, jobs, card = stage.recordings, stage.episodes, stage.resolved_card
        inputs = {
            "format": _FORMAT,
            "files": fingerprints.of_recordings(recordings, jobs),
            "card": stable_json(card, exclude=INCIDENTAL_CARD_KEYS),
            "task": data.task,
        }
        folder = folders.take(self._ingest_name, "ingest", inputs)
        for attempt in range(2, _TRIES + 1):  # in a new folder, as a run may have trained on the old one
            if folder.has_finished(layout.INFO) and _lost_episodes_to_a_crash(folder):
                folder = folders.take(self._ingest_name, "ingest", inputs | {"attempt": attempt})

        def make() -> None:
            earlier = folders.earlier(folder, "format", "card")
            carry.episodes(earlier, {job.version for job in jobs}, folder.path)
            _tell(self.name, stage.run(folder.path).summary)

        if self.stages.run(self._ingest_name, folder, folder.has_finished(layout.INFO), make):
            return _opened(Dataset(folder.path, None, self.name))
        return self._to_come(folder, card.embodiment, placeholder.picture_sizes(recordings, jobs))

    def _ask_for_card(self, recordings: Recordings, error: NeedsCard) -> InputError:
        if self.stages.dry_run:
            return InputError(f"{error} Give it a `card`. Without --dry-run, a draft of one is written.")
        asking = draft.ask_for_card(recordings, self.variant.keys.folder / f"{self.name}.card.yaml", None)
        return InputError(str(asking).replace("--card", "card:"))

    def _to_come(self, folder: Folder, robot: Embodiment, sizes: Mapping[str, placeholder.Size]) -> Prepared:
        assert self.stages.scratch
        if not (root := self.stages.scratch / folder.path.name).exists():
            placeholder.write(root, robot, sizes)
        return Prepared(Dataset(root, None, self.name), f"to come in {root.name}", exists=False)


def _lost_episodes_to_a_crash(folder: Folder) -> bool:
    """The machine may have been at fault."""
    return any(refusal.reason == CRASHED for refusal in Ledger.read(folder.path).rejected.values())


def _opened(dataset: Dataset) -> Prepared:
    return Prepared(dataset, fingerprints.of_dataset(dataset))


def _tell(name: str, ingested: Mapping[str, Any]) -> None:
    for note in ingested["notes"]:
        progress.say(f"{name}: {note}")
    progress.say(f"{name}: {ingested['episodes']} episodes and {ingested['frames']} frames.")
    if rejected := ingested["rejected"]:
        progress.say(
            f"{name}: {len(rejected)} more were set aside, which {layout.SIDE_FILE} lists. "
            "The first is {source}: {reason}".format(**rejected[0])
        )
