"""`record --from`: demonstrations are played again under the simulator's variations."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from embodia import simulators
from embodia.datasets import layout
from embodia.datasets.convert.ledger import finished_source
from embodia.datasets.convert.sources import open_source
from embodia.datasets.episode import ACTION, BadEpisode
from embodia.datasets.origin import Origin
from embodia.embodiment import Embodiment, gripper_conversion
from embodia.errors import InputError
from embodia.platform import progress
from embodia.platform.storage import Source
from embodia.platform.storage.files import location
from embodia.simulators import Replayer, Take
from embodia.stages.protocol import StageResult
from embodia.stages.record import collecting

type Found = tuple[str | None, np.ndarray, Mapping[str, np.ndarray]]  # an id, actions and first rows


@dataclass(frozen=True)
class Takes:
    """An endless order of tries. All demonstrations come before any comes again, in its next variation."""

    demonstrations: Sequence[Take]
    variations: Sequence[str]
    first_draw: int
    options: Mapping[str, Any]  # of the simulator

    def __getitem__(self, number: int) -> Take:
        turn, which = divmod(number, len(self.demonstrations))
        take, variation = self.demonstrations[which], self.variations[(which + turn) % len(self.variations)]
        draw = self.first_draw + turn // len(self.variations)
        return replace(take, origin=replace(take.origin, variation=variation, draw=draw))


def replayer(task: str, options: Mapping[str, Any] | None = None) -> Replayer:
    if not hasattr(simulator := simulators.create(task, options), "replay"):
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

    def inputs(self) -> dict[str, Any]:
        demonstrations = _hash(*self._takes.demonstrations)
        return {
            "task": self.task,
            "episodes": self.episodes,
            "seed": self.seed,
            "demonstrations": demonstrations,
        }

    def check(self) -> None:
        replayer(self.task)
        if self.source is not None:
            self.inputs()

    def run(self, out: str | Path) -> StageResult:
        replayer(self.task)
        if self._source.holds(location(out)):
            raise InputError(f"{out} lies in {self._source}, which it is made from. Choose another folder.")
        takes = self._takes
        wanted = self.episodes or len(takes.demonstrations) * len(takes.variations)
        tries = collecting.seeds_within_reach(self.episodes, 0) if self.episodes else range(wanted)
        build = partial(recorder, self.task, takes)
        result = collecting.collect(self.task, out, self.inputs(), build, tries, wanted)
        kept = result.summary["episodes"]
        if kept < (self.episodes or 1):
            raise InputError(
                f"Only {kept} of {result.summary['tried']} replays of {self._source} succeeded in "
                f"{self.task}. "
                "Check that it was recorded in this version of the simulator."
            )
        return result

    @cached_property
    def _source(self) -> Source:
        assert self.source is not None
        return finished_source(self.source)

    @cached_property
    def _takes(self) -> Takes:
        return takes_of(self.task, self._source, self.seed)


def takes_of(task: str, source: Source, seed: int) -> Takes:
    recorded, found = _demonstrations(source, task)
    options = replayer(task).options_for(recorded)
    with closing(simulators.create(task, options)) as simulator:
        robot, variations = simulator.embodiment, simulator.variations[1:]
    if misfits := recorded.model_copy(update={"cameras": (), "state": robot.state}).misfits(robot):
        raise InputError(
            f"{source} cannot be replayed in {task}: {'; '.join(misfits)}. Give other recordings."
        )
    convert = gripper_conversion(recorded.action, robot.action)
    return Takes([replace(one, actions=convert(one.actions)) for one in found], variations, seed, options)


def recorder(task: str, takes: Takes, out: Path) -> collecting.Worker:
    simulator = replayer(task, takes.options)
    return collecting.writing(lambda block, *where: simulator.replay([takes[n] for n in block], *where), out)


def _demonstrations(source: Source, task: str) -> tuple[Embodiment, list[Take]]:
    """The task's episodes that did not fail. Replays of one count as one."""
    is_ours = source.may_be_ours and source.exists(layout.SIDE_FILE)
    embodiment, found = _ingested(source) if is_ours else _recorded(source)
    takes, others = dict[str, Take](), set[str]()
    for episode_id, actions, first_rows in found:
        if not (origin := Origin.parse(episode_id)):
            continue
        if origin.task not in (task, f"{task}-v1"):
            others.add(origin.task)
        elif len(actions) and np.isfinite(actions).all():
            takes.setdefault(_hash(take := Take(origin, actions, first_rows)), take)
    if others and not takes:
        raise InputError(f"{source} was recorded in {', '.join(sorted(others))}, not {task}. Name its task.")
    if not takes or not embodiment:
        raise InputError(
            f"{source} holds no successful episode from a simulator, so there is nothing to replay. "
            "Give recordings from `embodia record` or ManiSkill, or a data set ingested from them."
        )
    return embodiment, list(takes.values())


def _ingested(source: Source) -> tuple[Embodiment | None, Iterator[Found]]:
    from embodia.datasets.dataset import Dataset

    dataset = Dataset(source.location)
    episodes = zip(dataset.episodes.to_pylist(), dataset.first_rows, dataset.lengths, strict=True)
    return dataset.embodiment, (
        (about.get("episode_id"), dataset.rows[ACTION][first : first + length], {})
        for about, first, length in episodes
        if about.get("success") is not False
    )


def _recorded(source: Source) -> tuple[Embodiment | None, Iterator[Found]]:
    recordings = open_source(source)
    if not (card := recordings.card):
        return None, iter(())

    def read() -> Iterator[Found]:
        for entry in recordings.episodes():
            try:
                with recordings.open(entry) as one:
                    if one.success is not False and Origin.parse(one.episode_id):
                        first_rows = {name: rows[0].copy() for name, rows in one.numbers.items() if len(rows)}
                        yield one.episode_id, card.columns(one.numbers)[ACTION], first_rows
            except BadEpisode as error:
                progress.say(f"Left out {recordings.name(entry)}: {error}")

    return card.embodiment, read()


def _hash(*takes: Take) -> str:
    digest = hashlib.sha256()
    for take in takes:
        digest.update(f"{take.origin.seed}:".encode() + take.actions.tobytes())
    return digest.hexdigest()[:16]
