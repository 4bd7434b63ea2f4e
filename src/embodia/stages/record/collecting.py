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
type Worker = Callable[[Block], tuple[int, int]]  # returns the first seed, and how many episodes it kept

_SEEDS_PER_FILE = 10
_TRIES_PER_EPISODE = 5
_SECONDS_PER_SEED = 600  # after which a simulator counts as hung; ray tracing is slow


def seeds_within_reach(episodes: int, seed: int) -> range:
    """Return all the seeds that recording `episodes` successes may try.

    Seeds count up from `seed`, and one that the expert fails is replaced by the next.
    """
    return range(seed, seed + _TRIES_PER_EPISODE * episodes + _SEEDS_PER_FILE)


def make_worker(record: Callable[[Block, Path, str], int], out: Path) -> Worker:
    """Return a worker that adds a block's files to `out` once they are complete.

    `record` takes the seeds, a scratch folder and a file name, and returns how many episodes it kept.
    """

    def record_block(seeds: Block) -> tuple[int, int]:
        worker_pool.expect(worker_pool.WORKER, _SECONDS_PER_SEED * len(seeds))
        with adding(out) as folder:
            return seeds[0], record(seeds, folder, file_name(seeds[0]))

    return record_block


def file_name(first_seed: int) -> str:
    """Return the name, without a suffix, of a block's files."""
    return f"trajectory_{first_seed}"


class BlockLog:
    """This log stores how many episodes each finished block has kept, so that a repeat can resume."""

    def __init__(self, out: Path) -> None:
        self._journal = Journal(out / BOOKKEEPING / "blocks.jsonl")
        rows = self._journal.unread()
        # Without an episode the folder is not bound to its inputs, so the rows may be of other work.
        if not any(row["episodes"] for row in rows):
            rows = []
        self._journal.rewrite(rows)
        self.episodes_by_first_seed: dict[int, int] = {row["first_seed"]: row["episodes"] for row in rows}

    @property
    def episodes(self) -> int:
        """How many episodes were kept in all."""
        return sum(self.episodes_by_first_seed.values())

    def add(self, first_seed: int, episodes: int) -> None:
        """Store that a block is finished."""
        self._journal.append({"first_seed": first_seed, "episodes": episodes})
        self.episodes_by_first_seed[first_seed] = episodes


def collect(
    task: str,
    out: str | Path,
    inputs: Mapping[str, Any],
    build_worker: Callable[[Path], Worker],
    seeds: range,
    episodes: int,
) -> StageResult:
    """Try `seeds` in order, until `episodes` have succeeded or no seed is left."""
    with claim(out, "record", inputs) as out:
        log = BlockLog(out)
        blocks, tried = _next_blocks(seeds, episodes, log)
        if not blocks:
            return StageResult(out, True, {"episodes": log.episodes, "tried": tried})
        with tracking.run("record", {**inputs, "out": out}) as run:
            size = cluster.count("GPU") or cluster.count("CPU")
            pool = worker_pool.WorkerPool(partial(build_worker, out), size, patience=_SECONDS_PER_SEED)
            with closing(pool), progress.bar("record", episodes) as show_progress:
                while blocks:
                    for first_seed, kept in pool.results(blocks, partial(_describe_failure, task)):
                        log.add(first_seed, kept)
                        show_progress(log.episodes)
                    blocks, tried = _next_blocks(seeds, episodes, log)
            run.log_metrics([(0, {"episodes": log.episodes, "expert_success": log.episodes / tried})])
        return StageResult(out, False, {"episodes": log.episodes, "tried": tried})


def _next_blocks(seeds: range, episodes: int, log: BlockLog) -> tuple[list[Block], int]:
    """Return the blocks to run next, and how many seeds will have been tried after them.

    Each round tries as many seeds as episodes are missing. The rounds are worked out again from the start,
    so the blocks are the same whatever the number of workers, and wherever a command was killed.
    """
    kept_by_block = log.episodes_by_first_seed
    missing = episodes
    untried = seeds
    unfinished: list[Block] = []
    while missing and untried and not unfinished:
        blocks = list(batched(untried[:missing], _SEEDS_PER_FILE))
        untried = untried[missing:]
        unfinished = [block for block in blocks if block[0] not in kept_by_block]
        missing -= sum(kept_by_block.get(block[0], 0) for block in blocks)
    return unfinished, len(seeds) - len(untried)


def _describe_failure(task: str, block: Block) -> str:
    return f"The simulator failed in {task}, on {file_name(block[0])}"
