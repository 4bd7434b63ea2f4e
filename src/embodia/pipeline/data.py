"""This module prepares a job's data sets. Each is opened where it lies, recorded, ingested or augmented."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

from embodia import simulators
from embodia.datasets import layout
from embodia.datasets.card import load_card
from embodia.datasets.convert import draft
from embodia.datasets.convert.ledger import IngestTask, Ledger
from embodia.datasets.convert.sources import Recordings
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import CRASHED
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.pipeline import edits, fingerprints, placeholder, reuse
from embodia.pipeline.folders import Folder
from embodia.pipeline.stages import StageRunner
from embodia.pipeline.sweep import Variant, stage_name
from embodia.platform import progress
from embodia.platform.config.inputs import Inputs, differences
from embodia.platform.storage.output import BOOKKEEPING
from embodia.schema import stable_json
from embodia.stages.augment import Augment, mode_settings
from embodia.stages.ingest.cards import INCIDENTAL_CARD_KEYS
from embodia.stages.ingest.stage import Ingest, NeedsCard
from embodia.stages.protocol import Stage
from embodia.stages.record import RecordExpert, RecordReplays
from embodia.stages.record.options import as_inputs
from embodia.wording import counted

_FORMAT = layout.SideFile.model_fields["version"].default
_MAX_INGEST_ATTEMPTS = 3  # for a source with episodes that crash their worker


@dataclass(frozen=True)
class PreparedDataset:
    """A prepared data set is ready for the train stage, or for its checks if it is still to be made."""

    dataset: Dataset
    fingerprint: str
    exists: bool = True  # otherwise `dataset` is a placeholder of the same shape


def prepare(runner: StageRunner, variants: Sequence[Variant]) -> list[list[PreparedDataset]]:
    """Return each variant's data sets. A data set that several variants share is prepared once."""
    cache: dict[str, PreparedDataset] = {}
    by_variant = []
    for variant in variants:
        by_name: dict[str, PreparedDataset] = {}
        for name, data in variant.pipeline.data.items():
            above = data.replay or data.augment
            original = by_name[above] if above else None
            key = repr((name, data.model_dump(exclude={"weight"}), original and original.fingerprint))
            if key not in cache:
                with variant.keys.blaming(f"data.{name}"):
                    cache[key] = _Preparation(runner, variant, name).run(original)
            by_name[name] = cache[key]
        by_variant.append(list(by_name.values()))
    return by_variant


class _Preparation:
    """A preparation takes one entry of a pipeline's `data` through the stages that it needs."""

    def __init__(self, runner: StageRunner, variant: Variant, name: str) -> None:
        self._runner = runner
        self._variant = variant
        self._name = name
        self._data = variant.pipeline.data[name]
        self._card_overrides = variant.keys.under(f"data.{name}.set")

    def run(self, original: PreparedDataset | None) -> PreparedDataset:
        """Prepare the data set. `original` is the one that its key `replay` or `augment` names, if any."""
        data = self._data
        if data.dataset:
            card = load_card(data.card).overridden(self._card_overrides) if data.card else None
            return _existing(Dataset(data.dataset, card, self._name))
        if data.record:
            return self._record_and_ingest(data.record, original)
        if original:
            return self._augment(original)
        assert data.source
        return self._ingest(data.source)

    def _stage_name(self, stage: str, *keys: str) -> str:
        """Name a stage after what sets it apart from others of its kind: its data set, and swept `keys`."""
        dataset_name = self._name if len(self._variant.pipeline.data) > 1 else ""
        label = self._variant.label(*(f"data.{self._name}.{key}" for key in keys))
        return stage_name(stage, dataset_name, label)

    def _name_of_last(self, stage: str) -> str:
        """Name the stage that writes the data set, which depends on all of its keys."""
        return self._stage_name(stage, *(key for key in type(self._data).model_fields if key != "weight"))

    @property
    def _ingest_name(self) -> str:
        return self._name_of_last("ingest")

    def _augment(self, original: PreparedDataset) -> PreparedDataset:
        data = self._data
        assert data.augment and data.mode
        overrides = self._variant.keys.under(f"data.{self._name}.set")
        if hasattr(mode_settings(data.mode, overrides), "simulator"):
            for key, value in self._variant.pipeline.data[data.augment].simulator.items():
                overrides.setdefault(f"simulator.{key}", value)
        stage = Augment(
            original.dataset, data.mode, data.model, data.copies, data.limit, data.seed, overrides=overrides
        )
        inputs: dict[str, Any] = {"format": _FORMAT, "data set": original.fingerprint, "limit": data.limit}
        if original.exists:
            inputs |= stage.inputs() | {"episodes": stage.episode_inputs()}
        else:
            inputs |= data.model_dump(include={"mode", "model", "copies", "seed", "set"})
        name = self._name_of_last("augment")
        folder = self._runner.folders.find_or_add(name, "augment", inputs)
        if not original.exists:
            folder.reason = ""  # these inputs are provisional

        def make() -> None:
            _print_summary(self._name, stage.run(folder.path).summary)

        if self._runner.run(name, folder, folder.has_finished(layout.INFO), make):
            return _existing(Dataset(folder.path, None, self._name))
        robot = original.dataset.embodiment
        sizes = {camera.name: original.dataset.picture_size(camera.name) for camera in robot.cameras}
        return self._placeholder(folder, robot, sizes)

    def _record_and_ingest(self, task: str, replayed: PreparedDataset | None) -> PreparedDataset:
        data = self._data
        inputs = {
            "task": task,
            "episodes": data.episodes,
            "seed": data.seed,
            "replay": replayed.fingerprint if replayed else None,
        } | as_inputs(data.simulator)
        name = self._stage_name("record", "record", "episodes", "seed", "replay", "simulator")
        folder = self._runner.folders.find_or_add(name, "record", inputs)
        done = folder.has_finished() and any(entry.name != BOOKKEEPING for entry in folder.path.iterdir())
        stage: Stage
        if replayed:
            source = replayed.dataset.root if replayed.exists else None
            stage = RecordReplays(task, source, data.episodes, data.seed, data.simulator)
        else:
            stage = RecordExpert(task, data.episodes or 0, data.seed, data.simulator)
        if not done:
            stage.check()
        if self._runner.run(name, folder, done, lambda: stage.run(folder.path)):
            return self._ingest(folder.path)
        return self._plan_ingest(task, folder)

    def _plan_ingest(self, task: str, record_folder: Folder) -> PreparedDataset:
        """List the ingest of recordings that do not exist yet, and take the robot from their simulator."""
        inputs = {"files": record_folder.path.name, "limit": self._data.limit}
        folder = self._runner.folders.find_or_add(self._ingest_name, "ingest", inputs)
        folder.reason = ""  # these inputs are provisional, so how they differ from stored ones means nothing
        self._runner.run(self._ingest_name, folder, False, lambda: None)
        with closing(simulators.create(task, self._data.simulator)) as simulator:
            return self._placeholder(folder, simulator.embodiment, {})

    def _ingest(self, source: str | Path) -> PreparedDataset:
        data = self._data
        stage = Ingest(
            source, card=data.card, task=data.task, limit=data.limit, overrides=self._card_overrides
        )
        stage.check_output(self._runner.out)
        try:
            folder = self._inherited_folder(stage) or self._ingest_folder(stage)
        except NeedsCard as error:
            raise self._ask_for_card(stage.recordings, error) from None
        done = folder.has_finished(layout.INFO)
        # A job whose stages are all done ends after its planning walk, so damage must be mended in that one.
        is_first_visit = not self._runner.executes and folder.path not in self._runner.visited
        if done and is_first_visit and not self._runner.dry_run:
            for note in stage.review(folder.path, f"delete {folder.path} and run the pipeline again."):
                progress.say(f"{self._name}: {note}")

        def make() -> None:
            earlier = self._runner.folders.earlier(folder, "format", "card")
            reuse.converted_episodes(earlier, {episode.version for episode in stage.episodes}, folder.path)
            _print_summary(self._name, stage.run(folder.path).summary)
            edits.carry_over(self._runner.folders.earlier(folder), folder.path)
            edits.carry_over_clicks(earlier, folder.path)  # another card may crop or flip the pictures

        if self._runner.run(self._ingest_name, folder, done, make):
            return _existing(Dataset(folder.path, None, self._name))
        embodiment = stage.resolved_card.embodiment
        sizes = placeholder.picture_sizes(stage.recordings, stage.episodes)
        return self._placeholder(folder, embodiment, sizes)

    def _inherited_folder(self, stage: Ingest) -> Folder | None:
        """Return the folder that an earlier release finished for this stage, perhaps with another card.

        Such a folder does not record the job's keys, so of several, that with the nearest card is taken.
        """
        candidates = []
        for folder in reversed(self._runner.folders.of_stage("ingest")):  # a later attempt comes first
            if not folder.has_finished(layout.INFO) or not Ledger.read(folder.path).card_is_inherited:
                continue
            with suppress(InputError):  # the folder may be that of another data set
                update = stage.repeat_on(folder.path)
                if update is None or _lost_episodes_to_a_crash(folder):
                    continue
                inputs = self._ingest_inputs(update.recordings, update.tasks)
                if not differences(folder.record.inputs, Inputs(inputs, ignored=["attempt"])):
                    candidates.append((stage.distance_from(update.card), folder))
        return min(candidates, key=itemgetter(0))[1] if candidates else None

    def _ingest_inputs(self, recordings: Recordings, episodes: Sequence[IngestTask]) -> dict[str, Any]:
        """Return all that decides what an ingest stage makes."""
        assert recordings.card
        return {
            "format": _FORMAT,
            "files": fingerprints.of_recordings(recordings, episodes),
            "card": stable_json(recordings.card, exclude=INCIDENTAL_CARD_KEYS),
            "task": self._data.task,
        }

    def _ingest_folder(self, stage: Ingest) -> Folder:
        """Return the folder of an ingest stage, or that of its next attempt if it lost episodes to a crash.

        The machine may have been at fault. Each attempt has its own folder, as a run may have
        trained on the one before.
        """
        folders = self._runner.folders
        stage.check()
        inputs = self._ingest_inputs(stage.recordings, stage.episodes)
        folder = folders.find_or_add(self._ingest_name, "ingest", inputs)
        for attempt in range(2, _MAX_INGEST_ATTEMPTS + 1):
            if folder.has_finished(layout.INFO) and _lost_episodes_to_a_crash(folder):
                folder = folders.find_or_add(self._ingest_name, "ingest", inputs | {"attempt": attempt})
        return folder

    def _ask_for_card(self, recordings: Recordings, error: NeedsCard) -> InputError:
        """Return the error for a missing card. Unless this is a dry run, write a draft of one too."""
        if self._runner.dry_run:
            return InputError(f"{error} Give it a `card`. Without --dry-run, a draft of one is written.")
        draft_path = self._variant.keys.folder / f"{self._name}.card.yaml"
        message = str(draft.ask_for_card(recordings, draft_path, None))
        return InputError(message.replace("--card", "card:"))

    def _placeholder(
        self, folder: Folder, embodiment: Embodiment, sizes: Mapping[str, placeholder.Size]
    ) -> PreparedDataset:
        """Return a placeholder for the data set that `folder` will hold."""
        assert self._runner.scratch
        root = self._runner.scratch / folder.path.name
        if not root.exists():
            placeholder.write(root, embodiment, sizes)
        return PreparedDataset(Dataset(root, None, self._name), f"to come in {root.name}", exists=False)


def _lost_episodes_to_a_crash(folder: Folder) -> bool:
    return any(refusal.reason == CRASHED for refusal in Ledger.read(folder.path).rejected.values())


def _existing(dataset: Dataset) -> PreparedDataset:
    return PreparedDataset(dataset, fingerprints.of_dataset(dataset))


def _print_summary(name: str, summary: Mapping[str, Any]) -> None:
    for note in summary["notes"]:
        progress.say(f"{name}: {note}")
    progress.say(
        f"{name}: {counted('episode', summary['episodes'])} and {counted('frame', summary['frames'])}."
    )
    rejected = summary["rejected"]
    if rejected:
        first = rejected[0]
        progress.say(
            f"{name}: Set aside {counted('episode', len(rejected))}, which {layout.SIDE_FILE} lists. "
            f"The first is {first['source']}: {first['reason']}"
        )
