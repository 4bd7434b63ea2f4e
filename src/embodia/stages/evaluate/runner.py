"""Runs the blocks of an evaluation that are not stored yet. It starts a cluster only if there is one."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from embodia.checkpoints.policy_ref import StoredPolicy
from embodia.errors import InputError, Unfinished
from embodia.eval import results
from embodia.eval.eval_policy import EvalPolicy
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.results import Entry, Ledger, Place, Row
from embodia.eval.workers import Block, BlockResult, Describe, EvalWorker, RenderVideos
from embodia.platform import cluster, progress
from embodia.platform.cluster import worker_pool
from embodia.platform.cluster.worker_pool import Fault, WorkerPool
from embodia.platform.code import code_version
from embodia.platform.redaction import redacted
from embodia.rollout.workers import WorkerSettings, start_pool
from embodia.simulators import Setup

_MOST_GIVEN_UP_IN_A_ROW = 2


class Runner:
    def __init__(
        self,
        arena: ResolvedSuite,
        out: Path,
        workers: int | None,
        policy_workers: int | None,
        before_work: Callable[[], object],
        beside_training: bool,
        compile: bool | None = None,
    ) -> None:
        self.arena, self.out, self.ledger = arena, out, Ledger(out)
        self.given_up: dict[Place, int] = {}  # how many episodes
        self.dropped: dict[str, str] = {}  # why, by the identity of each policy that kept failing
        self._counts, self._before_work = (workers, policy_workers), before_work
        self._beside_training, self._compile = beside_training, compile
        self._warned: set[str] = set()
        self._setups = {name: setups[0] for name, setups in self.ledger.setups().items()}
        self._pool: WorkerPool | None = None
        self._holds_models = False

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None

    def rest(self) -> None:
        """Frees what a training run that restarts might be waiting for."""
        if self._pool and (cluster.count("GPU") or not cluster.is_private()):
            self.close()

    def admit(self, entrants: Sequence[EvalPolicy]) -> None:
        """Before their first episodes. The block size is the simulator's to say, on the workers' machines."""
        self._holds_models |= any(isinstance(entrant.policy, StoredPolicy) for entrant in entrants)
        for task in self.arena.suite.tasks:
            if _simulator(task) in self._setups:
                continue
            # All that will have work are asked, so that they warm up together.
            busy = min(
                self._started().size, len(entrants) * len(self.arena.cells) * self.arena.suite.episodes
            )
            for _, answer in self._started().run([Describe(task)] * busy):
                if not isinstance(answer, Fault):
                    self._setups[_simulator(task)] = answer
                elif answer.final:
                    raise Unfinished(f"{task} does not start: {answer.reason}. {_where_to_look()}")

    @property
    def block_size(self) -> int:
        return max(setup.block_size for setup in self._setups.values())

    def play(
        self, requests: Sequence[tuple[EvalPolicy, range]], report: Callable[[int], None] | None = None
    ) -> list[list[Row]]:
        """Each entrant's rows on its seeds. `report` is told of each block's episodes as they are stored."""
        wanted = [self._blocks(entrant, seeds) for entrant, seeds in requests]
        missing = {
            block.place: block
            for blocks in wanted
            for block in blocks
            if not self._stored(block) and block.place not in self.given_up and self._is_wanted(block)
        }
        if missing and report:
            self._run(list(missing.values()), report)
        elif missing:
            with progress.bar("eval", sum(len(block.seeds) for block in missing.values())) as bar:
                self._run(list(missing.values()), counting(bar))
        for block in (
            b for blocks in wanted for b in blocks if not self._is_wanted(b) and not self._stored(b)
        ):
            self.given_up[block.place] = len(block.seeds)
        return [
            [row.model_copy(update={"checkpoint": b.name}) for b in blocks for row in self._stored(b)]
            for blocks in wanted
        ]

    def film(self, rows: Sequence[Row]) -> None:
        """A film that cannot be made is left out."""
        seeds: dict[tuple[Place, int], list[int]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: row.task):
            if not results.video_file(self.out, row).exists():
                seeds[row.place, row.block[1]].append(row.seed)
        if jobs := [RenderVideos(self.ledger.rows(*block), some) for block, some in seeds.items()]:
            with progress.bar("videos", len(jobs)) as bar:
                report = counting(bar)
                for _, answer in self._started().run(jobs):
                    report(int(not isinstance(answer, Fault) or answer.final))

    def _blocks(self, entrant: EvalPolicy, seeds: range) -> list[Block]:
        block = partial(Block, name=entrant.name, identity=entrant.identity, step=entrant.step)
        if entrant.policy is None:
            return [
                block(task, variation, (seed,), entrant.robots[task], None, actions)
                for (task, variation), episodes in entrant.recorded.items()
                for seed, actions in episodes.items()
            ]
        return [
            block(task, variation, some, entrant.robots[task], entrant.policy)
            for task, variation in self.arena.cells
            for some in batched(seeds, self._setups[_simulator(task)].block_size)
        ]

    def _stored(self, block: Block) -> list[Row]:
        return self.ledger.rows(block.place, len(block.seeds))

    def _is_wanted(self, block: Block) -> bool:
        return block.identity not in self.dropped

    def _run(self, blocks: Sequence[Block], report: Callable[[int], None]) -> None:
        in_a_row = 0
        for block, answer in self._started().run(blocks, _checkpoint_held, self._is_wanted):
            entry = partial(
                Entry,
                identity=block.identity,
                task=block.task,
                variation=block.variation,
                first_seed=block.seeds[0],
            )
            if isinstance(answer, BlockResult):
                self._check(block.task, answer.setup)
                for warning in answer.warnings - self._warned:
                    progress.say(warning)
                self._warned |= answer.warnings
                versions = answer.setup.versions | {"embodia": code_version()}
                setup = answer.setup.model_copy(update={"versions": versions})
                self.ledger.add(entry(setup=setup, latencies=answer.latencies), answer.rows)
                report(len(block.seeds))
                in_a_row = 0
                continue
            part = "policy" if answer.part == worker_pool.SERVICE else "simulator"
            self.ledger.add(entry(fault=part, reason=redacted(answer.reason)))
            then = "Giving up its episodes" if answer.final else "Trying again"
            progress.say(
                f"The {part} failed in {block.task}, from seed {block.seeds[0]}: {answer.reason}. {then}."
            )
            if answer.final and part == "policy":
                self.dropped[block.identity] = answer.reason
                progress.say(f"{block.name} is left out of the ranking.")
            elif answer.final:
                self.given_up[block.place] = len(block.seeds)
                if (in_a_row := in_a_row + 1) == _MOST_GIVEN_UP_IN_A_ROW:
                    raise Unfinished(f"The {part} keeps failing: {answer.reason}. {_where_to_look()}")

    def _check(self, task: str, now: Setup) -> None:
        before = self._setups[_simulator(task)]
        if (before.backend, before.block_size) != (now.backend, now.block_size):
            raise InputError(
                f"{self.out} holds episodes of the back end {before.backend} in blocks of "
                f"{before.block_size}, "
                f"and a worker here has {now.backend} and {now.block_size}. Their scenes differ, so choose "
                "another folder."
            )

    def _started(self) -> WorkerPool:
        if self._pool is None:
            if self._holds_models and cluster.is_private():  # elsewhere, each worker checks its own machine
                from embodia.platform import drivers

                drivers.refuse_unusable_gpu()
            self._before_work()
            gpus, (workers, policy_workers) = cluster.count("GPU"), self._counts
            if self._beside_training:
                gpus = min(gpus, policy_workers or 1)
            arena = self.arena
            self._pool = start_pool(
                partial(EvalWorker, self.out),
                WorkerSettings(arena.options, arena.suite.timeout, arena.instructions, self._compile),
                gpus=gpus,
                workers=workers,
                policy_workers=policy_workers if self._holds_models else 0,
            )
        return self._pool


def counting(bar: progress.Report) -> Callable[[int], None]:
    done = 0

    def add(more: int) -> None:
        nonlocal done
        bar(done := done + more)

    return add


def _simulator(task: str) -> str:
    return task.partition(":")[0]


def _checkpoint_held(block: Any) -> str | None:
    return block.identity if isinstance(block.policy, StoredPolicy) else None


def _where_to_look() -> str:
    logs = f"Ray's logs are in {cluster.log_folder()}" if cluster.is_private() else "See the cluster's logs"
    return f"{logs}. Repeat the command to go on."
