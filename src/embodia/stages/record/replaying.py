"""This module holds `record --from`, which replays demonstrations under the simulator's variations."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from embodia.datasets import checksums, layout
from embodia.datasets.convert.ledger import finished_source
from embodia.datasets.convert.sources import open_source
from embodia.datasets.copies import CopyOf
from embodia.datasets.episode import ACTION, STATE, BadEpisode
from embodia.datasets.origin import Origin
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform import progress
from embodia.platform.storage import Source
from embodia.platform.storage.files import location
from embodia.policies.conversion import VectorConversion
from embodia.simulators import Replayer, Take
from embodia.stages.protocol import StageResult
from embodia.stages.record import collecting
from embodia.stages.record.options import as_inputs, open_simulator


@dataclass(frozen=True)
class ReplaySchedule:
    """A schedule is an endless sequence of replays to try.

    All demonstrations come before any comes again, in its next variation. Once each has had every variation,
    the variations are drawn anew.
    """

    demonstrations: Sequence[Take]
    variations: Sequence[str]
    first_draw: int  # the seed that the first variations are drawn from
    options: Mapping[str, Any]  # of the simulator

    def __getitem__(self, number: int) -> Take:
        repetition, index = divmod(number, len(self.demonstrations))
        take = self.demonstrations[index]
        variation = self.variations[(index + repetition) % len(self.variations)]
        draw = self.first_draw + repetition // len(self.variations)
        copy_of = take.copy_of and CopyOf(
            episode=take.copy_of.episode,
            checksum=take.copy_of.checksum,
            mode=f"replay under {variation}",
            draw=str(draw),
        )
        return replace(take, origin=replace(take.origin, variation=variation, draw=draw), copy_of=copy_of)


def replayer(task: str, options: Mapping[str, Any] | None = None) -> Replayer:
    """Return the task's simulator, or refuse one that cannot replay."""
    simulator = open_simulator(task, options)
    if not hasattr(simulator, "replay"):
        raise InputError(f"The simulator of {task} cannot record replays. Record its expert instead.")
    return cast(Replayer, simulator)


@dataclass
class RecordReplays:
    """This stage replays the demonstrations in `source`, and keeps `episodes` that succeed.

    Without `episodes`, each is tried once under each variation. A pipeline may check it without a `source`.
    """

    task: str
    source: str | Path | None
    episodes: int | None = None
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)  # of the simulator

    def inputs(self) -> dict[str, Any]:
        return (
            {
                "task": self.task,
                "episodes": self.episodes,
                "seed": self.seed,
                "demonstrations": _digest(*self._schedule.demonstrations),
            }
            | _subtask_inputs(self._schedule.demonstrations)
            | as_inputs(self.options)
        )

    def check(self) -> None:
        replayer(self.task, self.options)
        if self.source is not None:
            self.inputs()

    def run(self, out: str | Path) -> StageResult:
        replayer(self.task, self.options)
        if self._source.holds(location(out)):
            raise InputError(f"{out} lies in {self._source}, which it is made from. Choose another folder.")
        schedule = self._schedule
        wanted = self.episodes or len(schedule.demonstrations) * len(schedule.variations)
        # The numbers of the schedule's replays take the place of seeds.
        tries = collecting.seeds_within_reach(self.episodes, 0) if self.episodes else range(wanted)
        build_worker = partial(recorder, self.task, schedule)
        result = collecting.collect(self.task, out, self.inputs(), build_worker, tries, wanted)
        kept = result.summary["episodes"]
        if kept < (self.episodes or 1):
            raise InputError(
                f"Only {kept} of {result.summary['tried']} replays of {self._source} succeeded in "
                f"{self.task}. Check that it was recorded in this version of the simulator."
            )
        return result

    @cached_property
    def _source(self) -> Source:
        assert self.source is not None
        return finished_source(self.source)

    @cached_property
    def _schedule(self) -> ReplaySchedule:
        return make_schedule(self.task, self._source, self.seed, self.options)


def make_schedule(
    task: str, source: Source, seed: int, options: Mapping[str, Any] | None = None
) -> ReplaySchedule:
    """Read the demonstrations in `source`, and convert their actions to those of the simulator's robot."""
    recorded_robot, demonstrations = _read_demonstrations(source, task)
    options = {**replayer(task, options).options_for(recorded_robot), **(options or {})}
    with closing(open_simulator(task, options)) as simulator:
        robot = simulator.embodiment
        variations = simulator.variations[1:]  # the first is the unvaried scene
    # Only the actions are replayed, so the cameras and the state need not fit.
    only_actions = recorded_robot.model_copy(update={"cameras": (), "state": robot.state})
    misfits = only_actions.misfits(robot, converted=True)
    if misfits:
        raise InputError(
            f"{source} cannot be replayed in {task}: {'; '.join(misfits)}. Give other recordings."
        )
    convert = VectorConversion(recorded_robot.action, robot.action)
    converted = [replace(take, actions=convert(take.actions)) for take in demonstrations]
    return ReplaySchedule(converted, variations, seed, options)


def recorder(task: str, schedule: ReplaySchedule, out: Path) -> collecting.Worker:
    """Build a worker that records blocks of the schedule's replays into `out`."""
    simulator = replayer(task, schedule.options)

    def replay(numbers: collecting.Block, folder: Path, name: str) -> int:
        return simulator.replay([schedule[number] for number in numbers], folder, name)

    return collecting.make_worker(replay, out)


def _read_demonstrations(source: Source, task: str) -> tuple[Embodiment, list[Take]]:
    """Return the source's robot, and its episodes of `task` that did not fail. Replays of one count once."""
    is_dataset = source.may_be_ours and source.exists(layout.SIDE_FILE)
    embodiment, takes = _read_dataset(source) if is_dataset else _read_recordings(source)
    distinct: dict[str, Take] = {}
    other_tasks = set()
    for take in takes:
        if take.origin.task not in (task, f"{task}-v1"):
            other_tasks.add(take.origin.task)
        elif len(take.actions) and np.isfinite(take.actions).all():
            distinct.setdefault(_digest(take), take)
    if other_tasks and not distinct:
        names = ", ".join(sorted(other_tasks))
        raise InputError(f"{source} was recorded in {names}, not {task}. Name its task.")
    if not distinct or not embodiment:
        raise InputError(
            f"{source} holds no successful episode from a simulator, so there is nothing to replay. "
            "Give recordings from `embodia record` or ManiSkill, or a data set ingested from them."
        )
    return embodiment, list(distinct.values())


def _read_dataset(source: Source) -> tuple[Embodiment | None, Iterator[Take]]:
    """Return the robot of a data set that `ingest` made, and its simulated episodes that did not fail."""
    from embodia.datasets import held_out
    from embodia.datasets.dataset import Dataset
    from embodia.datasets.edits import episode_column
    from embodia.lineage.splits import recorded_checksums

    dataset = Dataset(source.location)

    def read() -> Iterator[Take]:
        origins = held_out.origins(dataset)
        successes = episode_column(dataset.episodes, "success")
        numbers = held_out.numbers_for_split(dataset)
        for episode in dataset.kept.tolist():
            origin = origins[episode]
            # Actions that start later would not fit the scene's first state.
            if origin and successes[episode] is not False and dataset.edits.of(episode).keeps_start:
                checksum = int(recorded_checksums(dataset)[episode])
                copy_of = CopyOf(episode=int(numbers[episode]), checksum=checksum, mode="replay")
                actions = dataset.episode_rows(ACTION, episode)
                yield Take(origin, actions, {}, dataset.subtasks(episode), copy_of)

    return dataset.embodiment, read()


def _read_recordings(source: Source) -> tuple[Embodiment | None, Iterator[Take]]:
    """Return the robot of raw recordings, if they say, and their simulated episodes that did not fail."""
    recordings = open_source(source)
    card = recordings.card
    if not card:
        return None, iter(())

    def read() -> Iterator[Take]:
        for number, entry in enumerate(recordings.episodes()):  # as `ingest` numbers them
            try:
                with recordings.open(entry) as recording:
                    origin = Origin.parse(recording.episode_id)
                    if origin and recording.success is not False:
                        streams = recording.numbers
                        first_rows = {name: rows[0].copy() for name, rows in streams.items() if len(rows)}
                        columns = card.columns(streams)
                        checksum = checksums.of_rows(columns[ACTION], columns.get(STATE))
                        copy_of = recording.copy_of or CopyOf(
                            episode=number, checksum=checksum, mode="replay"
                        )
                        yield Take(origin, columns[ACTION], first_rows, recording.subtasks, copy_of)
            except BadEpisode as error:
                progress.say(f"Left out {recordings.name(entry)}: {error}")

    return card.embodiment, read()


def _subtask_inputs(takes: Sequence[Take]) -> dict[str, str]:
    """Return a hash of the takes' subtasks. Without any, the stage's inputs stay as they were stored."""
    labelled = [[subtask.model_dump() for subtask in take.subtasks] for take in takes]
    return {"subtasks": hashlib.sha256(repr(labelled).encode()).hexdigest()[:16]} if any(labelled) else {}


def _digest(*takes: Take) -> str:
    """Hash demonstrations by their scenes and actions, which a replay shares with its original."""
    digest = hashlib.sha256()
    for take in takes:
        digest.update(f"{take.origin.seed}:".encode() + take.actions.tobytes())
    return digest.hexdigest()[:16]
