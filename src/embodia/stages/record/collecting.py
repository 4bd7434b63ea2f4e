"""This module spreads blocks of seeds over workers until enough demonstrations have succeeded."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from embodia.platform import cluster, progress, tracking
from embodia.platform.cluster import worker_pool
from embodia.platform.storage.files import Journal
from embodia.platform.storage.folders import adding
from embodia.platform.storage.output import BOOKKEEPING, claim
from embodia.stages.protocol import StageResult

type Block = tuple[int, ...]  # seeds, whose episodes share a file
type Worker = Callable[[Block], tuple[int, int]]  # to the first seed, and how many episodes it kept

_SEEDS_PER_FILE = 10
_TRIES_PER_EPISODE = 5
_SECONDS_PER_SEED = 600  # after which a simulator counts as hung; ray tracing is slow


def seeds_within_reach(episodes: int, seed: int) -> range:
    """Seeds count up from `seed`, and one that the expert fails is replaced by the next."""
    return range(seed, seed + _TRIES_PER_EPISODE * episodes + _SEEDS_PER_FILE)


def writing(attempt: Callable[[Block, Path, str], int], out: Path) -> Worker:
    def record_block(seeds: Block) -> tuple[int, int]:
        worker_pool.expect(worker_pool.WORKER, _SECONDS_PER_SEED * len(seeds))
        with adding(out) as folder:
            return seeds[0], attempt(seeds, folder, file_name(seeds[0]))

    return record_block


def file_name(first_seed: int) -> str:
    return f"trajectory_{first_seed}"


class Tally:
    """How many episodes each finished block has left in a folder."""

    def __init__(self, out: Path) -> None:
        self._journal = Journal(out / BOOKKEEPING / "blocks.jsonl")
        rows = self._journal.unread()
        if not any(row["episodes"] for row in rows):  # nothing binds the folder, so they may be of other work
            rows = []
        self._journal.rewrite(rows)
        self.blocks: dict[int, int] = {row["first_seed"]: row["episodes"] for row in rows}

    @property
    def episodes(self) -> int:
        return sum(self.blocks.values())

    def add(self, first_seed: int, episodes: int) -> None:
        self._journal.append({"first_seed": first_seed, "episodes": episodes})
        self.blocks[first_seed] = episodes


def collect(
    task: str,
    out: str | Path,
    request: Mapping[str, Any],
    build: Callable[[Path], Worker],
    seeds: range,
    episodes: int,
) -> StageResult:
    """Tries `seeds` in order, until `episodes` have succeeded or no seed is left."""
    with claim(out, "record", request) as out:
        tally = Tally(out)
        blocks, tried = _next_blocks(seeds, episodes, tally)
        if not blocks:
            return StageResult(out, True, {"episodes": tally.episodes, "tried": tried})
        with tracking.run("record", {**request, "out": out}) as run:
            size = cluster.count("GPU") or cluster.count("CPU")
            workers = worker_pool.WorkerPool(partial(build, out), size, patience=_SECONDS_PER_SEED)
            with closing(workers), progress.bar("record", episodes) as report:
                while blocks:
                    for answer in workers.results(blocks, partial(_failure, task)):
                        tally.add(*answer)
                        report(tally.episodes)
                    blocks, tried = _next_blocks(seeds, episodes, tally)
            run.log_metrics([(0, {"episodes": tally.episodes, "expert_success": tally.episodes / tried})])
        return StageResult(out, False, {"episodes": tally.episodes, "tried": tried})


def _next_blocks(seeds: range, missing: int, tally: Tally) -> tuple[list[Block], int]:
    """And how many seeds are then tried. Blocks are fixed, so workers and kills change nothing."""
    untried, waiting = seeds, list[Block]()
    while missing and untried and not waiting:
        blocks, untried = list(batched(untried[:missing], _SEEDS_PER_FILE)), untried[missing:]
        waiting = [block for block in blocks if block[0] not in tally.blocks]
        missing -= sum(tally.blocks.get(block[0], 0) for block in blocks)
    return waiting, len(seeds) - len(untried)


def _failure(task: str, block: Block) -> str:
    return f"The simulator failed in {task}, on {file_name(block[0])}"
