"""This module holds the augment stage, which copies a data set's episodes with other pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from embodia.datasets.card import load_card
from embodia.datasets.copies import CopyOf
from embodia.datasets.dataset import Dataset
from embodia.datasets.held_out import numbers_for_split
from embodia.datasets.layout import Rejection, SideFile
from embodia.datasets.meta_files import fingerprint
from embodia.errors import InputError, unknown_name
from embodia.lineage import records, splits
from embodia.platform import cluster, pages, progress, tracking
from embodia.platform.cluster import model_workers
from embodia.platform.config import settings
from embodia.platform.config.settings import LocatedOverrides
from embodia.platform.storage.files import location, read_stored, write_json
from embodia.platform.storage.output import claim
from embodia.policies.base_model import digest
from embodia.schema import Schema
from embodia.stages import derived
from embodia.stages.augment.background import BackgroundSettings
from embodia.stages.augment.numbering import Numbering
from embodia.stages.augment.originals import Originals
from embodia.stages.augment.protocols import ModeSettings
from embodia.stages.augment.restyle import RestyleSettings
from embodia.stages.augment.worker import (
    AugmentPlan,
    AugmentTask,
    AugmentWorker,
    Outcome,
    staged_folder,
)
from embodia.stages.ingest.cards import without_secrets
from embodia.stages.protocol import StageResult
from embodia.wording import counted

MODES: dict[str, type[ModeSettings]] = {"background": BackgroundSettings, "restyle": RestyleSettings}
SUMMARY = "augmented.json"  # written last

_TEMPLATE = Path(__file__).with_name("report.html")
_EPISODES_SHOWN = 6
_MOST_EPISODES_WITHOUT_RAY = 20  # so few are done here before Ray's workers would have started


class Summary(Schema):
    """A summary says what was written. It marks the output as finished."""

    version: int = 1
    mode: str
    data: str
    model: str | None
    episodes: int
    frames: int
    rejected: list[Rejection]
    notes: list[str]


def mode_settings(mode: str, overrides: Mapping[str, Any]) -> ModeSettings:
    """Return a mode's settings, or refuse an unknown mode or key. This needs no data set."""
    if mode not in MODES:
        raise unknown_name("mode", mode, MODES)

    def place(keys: Sequence[Any]) -> str:
        if isinstance(overrides, LocatedOverrides):
            return overrides.place(".".join(map(str, keys)))
        return f"--set for the mode {mode}"

    return settings.validate({}, overrides, MODES[mode], place)


@dataclass
class Augment:
    """This stage writes `copies` of each episode with new pictures. A higher `limit` adds to a lower one."""

    dataset: str | Path | Dataset
    mode: str
    model: str | None = None
    copies: int = 1
    limit: int | None = None
    seed: int = 0
    workers: int | None = None
    card: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def inputs(self) -> dict[str, Any]:
        plan = self._plan
        return plan.method.inputs() | {
            "data fingerprint": plan.dataset.fingerprint,
            "data edits": plan.dataset.edits.digest,
            "mode": self.mode,
            "copies": self.copies,
            "seed": self.seed,
        }

    def episode_inputs(self) -> str:
        """Return a hash of what decides single episodes, such as clicks. `inputs` leaves that out."""
        return digest([task.inputs for task in self._tasks])

    def check(self) -> None:
        self.inputs()

    def run(self, out: str | Path) -> StageResult:
        out = location(out)
        derived.refuse_inside(out, str(self._plan.dataset.root), "DATASET")
        with claim(out, "augment", self.inputs()):
            done = derived.finished(out, [task.episode for task in self._tasks])
            outcomes = derived.read_outcomes(out, sorted(done), Outcome)
            missing = [
                task
                for task in self._tasks
                if task.episode not in done or outcomes[task.episode].inputs != task.inputs
            ]
            reused = not missing and (out / SUMMARY).exists()
            if not reused:
                self._augment(out, missing)
            summary = read_stored(out / SUMMARY, Summary).model_dump(exclude={"version"})
            return StageResult(out, reused, summary | {"report": str(out / derived.REPORT)})

    @cached_property
    def _plan(self) -> AugmentPlan:
        chosen = mode_settings(self.mode, self.overrides)
        dataset = self.dataset
        if not isinstance(dataset, Dataset):
            dataset = Dataset(dataset, load_card(self.card) if self.card else None)
        if not dataset.embodiment.cameras:
            raise InputError(f"{dataset.root} has no camera, so there is no picture to change.")
        if not len(dataset.kept):
            raise InputError(f"Every episode of {dataset.root} is dropped. Restore some with `embodia edit`.")
        dataset.check_rows()
        return AugmentPlan(dataset, chosen.method(dataset, self.model), self.copies, self.seed)

    @cached_property
    def _tasks(self) -> list[AugmentTask]:
        dataset, method = self._plan.dataset, self._plan.method
        numbers = numbers_for_split(dataset)
        checksums = splits.recorded_checksums(dataset)
        without_card = fingerprint(dataset.root)
        tasks = []
        for position, episode in enumerate(dataset.kept[: self.limit].tolist()):
            copy_of = CopyOf(
                episode=int(numbers[episode]),
                checksum=int(checksums[episode]),
                mode=self.mode,
                data=str(dataset.root),
                fingerprint=without_card,
                model=method.model or "",
            )
            shown = position < _EPISODES_SHOWN
            tasks.append(AugmentTask(episode, copy_of, method.episode_inputs(episode), shown))
        return tasks

    def _augment(self, out: Path, missing: Sequence[AugmentTask]) -> None:
        """Run the `missing` tasks, and then write the outputs of all."""
        plan = self._plan
        parameters = {"data": plan.dataset.root, "out": out, "limit": self.limit}
        with tracking.run("augment", self.inputs() | parameters) as run:
            records.log_data(run, [records.of_dataset(plan.dataset)], "augmentation")
            derived.begin(out, SUMMARY)
            for task in missing:  # or an episode that is half redone could pass for finished
                derived.outcome_file(out, task.episode).unlink(missing_ok=True)
            finished = model_workers.run_jobs(
                partial(AugmentWorker, plan, out),
                missing,
                self._worker_count(len(missing)),
                failed=lambda task: f"A worker failed at {derived.episode_name(plan.dataset, task.episode)}",
            )
            with progress.bar("augment", len(self._tasks)) as show_progress:
                for done in accumulate(finished, initial=len(self._tasks) - len(missing)):
                    show_progress(done)
            summary = self._write_outputs(out)
            run.log_metrics([(0, {"episodes": summary.episodes, "frames": summary.frames})])
            run.log_file(out / derived.REPORT)

    def _worker_count(self, episodes: int) -> int | None:
        """Return how many workers to ask for. Work without a model also spreads over a machine's cores."""
        if self.workers or self._plan.method.model or episodes <= _MOST_EPISODES_WITHOUT_RAY:
            return self.workers
        return cluster.count("GPU") or cluster.count("CPU")

    def _write_outputs(self, out: Path) -> Summary:
        """Write the data set, the report and the summary from what the workers stored."""
        dataset, method = self._plan.dataset, self._plan.method
        outcomes = derived.read_outcomes(out, [task.episode for task in self._tasks], Outcome)
        rejected = derived.rejections(outcomes, partial(derived.episode_name, dataset))
        usable = {episode for episode, outcome in outcomes.items() if not outcome.refusal}
        numbering = Numbering.update(out, usable, self.copies, dataset.edits)
        card = Originals(dataset).card
        side_file = SideFile(
            embodiment=dataset.embodiment, card=without_secrets(card), rejected=tuple(rejected)
        )
        folders = [staged_folder(out, episode, copy) for episode, copy in numbering.copies]
        derived.assemble(out, folders, side_file, str(dataset.root))
        summary = Summary(
            mode=self.mode,
            data=str(dataset.root),
            model=method.model,
            episodes=self.copies * len(usable),
            frames=self.copies * int(dataset.lengths[sorted(usable)].sum()),
            rejected=rejected,
            notes=method.notes(),
        )
        shown = {episode: outcome for episode, outcome in outcomes.items() if outcome.preview}
        pages.write(out / derived.REPORT, _TEMPLATE, **summary.model_dump(), shown=shown, counted=counted)
        write_json(out / SUMMARY, summary)
        return summary
