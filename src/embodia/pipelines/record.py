"""The record stage: a simulator's scripted expert makes demonstrations."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import batched
from pathlib import Path
from typing import cast

from embodia import simulators
from embodia.errors import InputError, Unfinished
from embodia.pipelines.output import BOOKKEEPING, StageResult, claim
from embodia.platform import cluster, crew, progress, tracking
from embodia.platform.files import Journal, replacing
from embodia.simulators import Demonstrator

_SEEDS_PER_FILE = 10
_TRIES_PER_EPISODE = 5
_SECONDS_PER_SEED = 600  # after which a simulator counts as hung; ray tracing is slow


def demonstrator(task: str) -> Demonstrator:
    simulator = simulators.create(task)
    if not hasattr(simulator, "record"):
        raise InputError(f"The simulator of {task} has no scripted experts. Ingest recordings of it instead.")
    expert = cast(Demonstrator, simulator)
    expert.check_expert()
    return expert


def seeds_within_reach(episodes: int, seed: int) -> range:
    """Seeds count up from `seed`, and one that the expert fails is replaced by the next."""
    return range(seed, seed + _TRIES_PER_EPISODE * episodes + _SEEDS_PER_FILE)


def record(task: str, out: str | Path, *, episodes: int, seed: int) -> StageResult:
    demonstrator(task)
    request = {"task": task, "episodes": episodes, "seed": seed}
    with claim(out, "record", request) as out:
        journal = Journal(out / BOOKKEEPING / "blocks.jsonl")
        journal.rewrite(rows := journal.unread())
        done = {row["first_seed"]: row["episodes"] for row in rows}
        reused = sum(done.values()) == episodes
        if not reused:
            with tracking.run("record", request | {"out": out}) as run:
                tried = _record_missing(task, out, episodes, seed, done, journal)
                run.log_metrics([(0, {"episodes": episodes, "expert_success": episodes / tried})])
        return StageResult(out, reused, {"episodes": episodes})


def _record_missing(
    task: str, out: Path, episodes: int, seed: int, done: dict[int, int], journal: Journal
) -> int:
    """Returns how many seeds it took. Blocks of seeds are fixed, so workers and kills change nothing."""
    untried, missing = seeds_within_reach(episodes, seed), episodes
    size = cluster.count("GPU") or cluster.count("CPU")
    workers = crew.Crew(partial(recorder, task, out), size, patience=_SECONDS_PER_SEED)
    with closing(workers), progress.bar("record", episodes) as report:
        while missing:
            if missing > len(untried):
                raise Unfinished(f"The expert of {task} fails on most seeds. Check the simulator's version.")
            blocks, untried = list(batched(untried[:missing], _SEEDS_PER_FILE)), untried[missing:]
            for block, answer in workers.run([block for block in blocks if block[0] not in done]):
                if isinstance(answer, crew.Fault):
                    problem = f"The simulator failed in {task}, from seed {block[0]}: {answer.reason}."
                    if answer.final:
                        raise Unfinished(f"{problem} Repeat the command to go on.")
                    progress.say(f"{problem} Trying again.")
                    continue
                first_seed, successes = answer
                journal.append({"first_seed": first_seed, "episodes": successes})
                done[first_seed] = successes
                report(sum(done.values()))
            missing -= sum(done[block[0]] for block in blocks)
    return untried.start - seed


def recorder(task: str, out: Path) -> Callable[[tuple[int, ...]], tuple[int, int]]:
    """What a worker runs."""
    expert = demonstrator(task)

    def record_block(seeds: tuple[int, ...]) -> tuple[int, int]:
        crew.expect(crew.WORKER, _SECONDS_PER_SEED * len(seeds))
        with tempfile.TemporaryDirectory() as scratch:
            successes = expert.record(seeds, Path(scratch), f"trajectory_{seeds[0]}")
            for file in sorted(filter(Path.is_file, Path(scratch).rglob("*"))):
                with replacing(out / file.relative_to(scratch).as_posix()) as target:
                    shutil.move(file, target)
        return seeds[0], successes

    return record_block
