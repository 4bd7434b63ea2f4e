"""This module holds the record stage in its plain form, where a scripted expert makes the demonstrations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

from embodia.errors import InputError, Unfinished
from embodia.simulators import Demonstrator
from embodia.stages.protocol import StageResult
from embodia.stages.record import collecting
from embodia.stages.record.options import as_inputs, open_simulator


@dataclass
class RecordExpert:
    """This stage keeps `episodes` successes of the expert of `task`, which is SIMULATOR:TASK."""

    task: str
    episodes: int
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)  # of the simulator

    def inputs(self) -> dict[str, Any]:
        return {"task": self.task, "episodes": self.episodes, "seed": self.seed} | as_inputs(self.options)

    def check(self) -> None:
        _demonstrator(self.task, self.options)

    def run(self, out: str | Path) -> StageResult:
        self.check()
        seeds = collecting.seeds_within_reach(self.episodes, self.seed)
        build_worker = partial(recorder, self.task, options=self.options)
        result = collecting.collect(self.task, out, self.inputs(), build_worker, seeds, self.episodes)
        if result.summary["episodes"] < self.episodes:
            raise Unfinished(f"The expert of {self.task} fails on most seeds. Check the simulator's version.")
        return result


def recorder(task: str, out: Path, options: Mapping[str, Any] | None = None) -> collecting.Worker:
    """Build a worker that records the expert into `out`."""
    return collecting.make_worker(_demonstrator(task, options).record, out)


def _demonstrator(task: str, options: Mapping[str, Any] | None) -> Demonstrator:
    simulator = open_simulator(task, options)
    if not hasattr(simulator, "record"):
        raise InputError(f"The simulator of {task} has no scripted experts. Ingest recordings of it instead.")
    expert = cast(Demonstrator, simulator)
    expert.check_expert()
    return expert
