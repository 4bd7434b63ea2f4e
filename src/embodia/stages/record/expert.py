"""This module holds the record stage in its plain form, where a scripted expert makes the demonstrations."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from embodia import simulators
from embodia.errors import InputError, Unfinished
from embodia.simulators import Demonstrator
from embodia.stages.protocol import StageResult
from embodia.stages.record import collecting


@dataclass
class RecordExpert:
    """This stage keeps `episodes` successes of the expert of `task`, which is SIMULATOR:TASK."""

    task: str
    episodes: int
    seed: int = 0

    def inputs(self) -> dict[str, Any]:
        return {"task": self.task, "episodes": self.episodes, "seed": self.seed}

    def check(self) -> None:
        _demonstrator(self.task)

    def run(self, out: str | Path) -> StageResult:
        self.check()
        seeds = collecting.seeds_within_reach(self.episodes, self.seed)
        build_worker = partial(recorder, self.task)
        result = collecting.collect(self.task, out, self.inputs(), build_worker, seeds, self.episodes)
        if result.summary["episodes"] < self.episodes:
            raise Unfinished(f"The expert of {self.task} fails on most seeds. Check the simulator's version.")
        return result


def recorder(task: str, out: Path) -> collecting.Worker:
    """Build a worker that records the expert into `out`."""
    return collecting.make_worker(_demonstrator(task).record, out)


def _demonstrator(task: str) -> Demonstrator:
    simulator = simulators.create(task)
    if not hasattr(simulator, "record"):
        raise InputError(f"The simulator of {task} has no scripted experts. Ingest recordings of it instead.")
    expert = cast(Demonstrator, simulator)
    expert.check_expert()
    return expert
