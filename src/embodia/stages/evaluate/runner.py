"""This module runs the blocks of episodes that an evaluation has not stored yet."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

from embodia.checkpoints.policy_ref import StoredPolicy
from embodia.errors import InputError, Unfinished
from embodia.eval import results
from embodia.eval.eval_policy import EvalPolicy
from embodia.eval.planner import EvalPlanner, ModelWorker
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.results import BlockKey, Entry, Ledger, Row
from embodia.eval.workers import Block, BlockResult, Describe, EvalWorker, RenderVideos
from embodia.platform import cluster, drivers, progress
from embodia.platform.cluster import worker_pool
from embodia.platform.cluster.faults import Tracebacks
from embodia.platform.cluster.worker_pool import Fault, WorkerPool
from embodia.platform.code import code_version
from embodia.platform.redaction import redacted
from embodia.rollout.workers import start_pool
from embodia.simulators import Setup

_MOST_GIVEN_UP_IN_A_ROW = 2


class Runner:
    """A runner gives blocks to a worker pool, and stores their results in the ledger of `out`.

    The pool, and with it the cluster, starts only when there is work. `before_work` is called just before.
    """

    def __init__(
        self,
        resolved_suite: ResolvedSuite,
        out: Path,
        workers: int | None,
        policy_workers: int | None,
        before_work: Callable[[], object],
        beside_training: bool,
        compile: bool | None = None,
        planner: EvalPlanner | None = None,
    ) -> None:
        self.resolved_suite = resolved_suite.with_subtasks(planner.subtasks) if planner else resolved_suite
        self.planner = planner
        self.out = out
        self.ledger = Ledger(out)
        self.given_up: dict[BlockKey, int] = {}  # how many episodes each such block has
        self.dropped: dict[str, str] = {}  # the reason, by the identity of each policy that kept failing
        self._workers = workers
        self._policy_workers = policy_workers
        self._before_work = before_work
        self._beside_training = beside_training
        self._compile = compile
        self._warned: set[str] = set()
        self._tracebacks = Tracebacks()
        self._setup_keys = resolved_suite.setup_keys
        self._setups = {self._setup_keys[one.task]: one.setup for one in self.ledger.entries if one.setup}
        self._pool: WorkerPool | None = None
        self._holds_models = bool(planner and planner.is_local)
        self._ran: set[BlockKey] = set()  # the blocks that this command has stored

    def close(self) -> None:
        """End the workers. Later work starts new ones."""
        if self._pool:
            self._pool.close()
        self._pool = None

    def release_gpus(self) -> None:
        """Free the resources that a training run might be waiting for when it restarts."""
        if self._pool and (cluster.count("GPU") or not cluster.is_private()):
            self.close()

    def prepare(self, policies: Sequence[EvalPolicy]) -> None:
        """Prepare for the first episodes of `policies`, by learning each simulator's block size.

        Only the simulator can say that size, on the workers' machines.
        """
        if any(isinstance(policy.policy, StoredPolicy) for policy in policies):
            self._holds_models = True
        episodes = len(policies) * len(self.resolved_suite.cells) * self.resolved_suite.suite.episodes
        for task, setup_key in self._setup_keys.items():  # a replay may name them otherwise than the suite
            if setup_key not in self._setups:
                # All workers that will have work are asked, so that they warm up together.
                self._learn_setup(task, workers=min(self._started_pool().size, episodes))

    @property
    def block_size(self) -> int:
        """The largest number of episodes that a simulator of the suite runs at once."""
        return max(setup.block_size for setup in self._setups.values())

    def score(
        self, requests: Sequence[tuple[EvalPolicy, range]], report: Callable[[int], None] | None = None
    ) -> list[list[Row]]:
        """Return each policy's rows on its seeds, after running the blocks that are missing.

        `report` is told the number of episodes in each block as it is stored. By default, a bar shows them.
        """
        blocks_by_request = [self._blocks(policy, seeds) for policy, seeds in requests]
        all_blocks = list(chain.from_iterable(blocks_by_request))
        missing = {block.block_key: block for block in all_blocks if self._is_missing(block)}
        if missing and report:
            self._run(list(missing.values()), report)
        elif missing:
            with progress.bar("eval", sum(len(block.seeds) for block in missing.values())) as bar:
                self._run(list(missing.values()), counting(bar))
        for block in all_blocks:
            if not self._is_wanted(block) and not self._stored(block):
                self.given_up[block.block_key] = len(block.seeds)
        return [self._named_rows(blocks) for blocks in blocks_by_request]

    def render_videos(self, rows: Sequence[Row]) -> None:
        """Render the videos of `rows` that do not exist yet. A video that cannot be made is left out."""
        seeds_by_block: dict[tuple[BlockKey, int], list[int]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: row.task):
            if not results.video_file(self.out, row).exists():
                seeds_by_block[row.block_key, row.block[1]].append(row.seed)
        jobs = [RenderVideos(self.ledger.rows(*block), seeds) for block, seeds in seeds_by_block.items()]
        if not jobs:
            return
        with progress.bar("videos", len(jobs)) as bar:
            report = counting(bar)
            for job, answer in self._started_pool().run(jobs):
                if isinstance(answer, Fault):
                    self._tracebacks.show(answer)
                    then = "It is left out" if answer.final else "Trying again"
                    progress.say(f"A video of {job.block[0].task} failed: {answer.summary}. {then}.")
                if not isinstance(answer, Fault) or answer.final:
                    report(1)

    def _learn_setup(self, task: str, workers: int) -> None:
        for _, answer in self._started_pool().run([Describe(task)] * workers):
            if not isinstance(answer, Fault):
                self._setups[self._setup_keys[task]] = answer
                continue
            self._tracebacks.show(answer)
            if answer.final:
                raise Unfinished(f"{task} does not start: {answer.summary}. {_where_to_look()}")
            progress.say(f"{task} did not start: {answer.summary}. Trying again.")

    def _blocks(self, policy: EvalPolicy, seeds: range) -> list[Block]:
        """Split a policy's episodes into blocks. A replay has one block for each recorded episode."""
        block = partial(Block, name=policy.name, identity=policy.identity, step=policy.step)
        if policy.policy is None:
            return [
                block(task, variation, (seed,), policy.robots[task], None, actions)
                for (task, variation), episodes in policy.recorded.items()
                for seed, actions in episodes.items()
            ]
        return [
            block(task, variation, block_seeds, policy.robots[task], policy.policy)
            for task, variation in self.resolved_suite.cells
            for block_seeds in batched(seeds, self._setups[self._setup_keys[task]].block_size)
        ]

    def _stored(self, block: Block) -> list[Row]:
        return self.ledger.rows(block.block_key, len(block.seeds))

    def _named_rows(self, blocks: Sequence[Block]) -> list[Row]:
        """Return the blocks' stored rows, under the name that their policy has in this evaluation."""
        rows = []
        for block in blocks:
            rows += [row.model_copy(update={"checkpoint": block.name}) for row in self._stored(block)]
        return rows

    def _is_wanted(self, block: Block) -> bool:
        return block.identity not in self.dropped

    def _is_missing(self, block: Block) -> bool:
        stored = self._stored(block)
        is_spoilt = any(row.planner_failed for row in stored) and block.block_key not in self._ran
        return (not stored or is_spoilt) and block.block_key not in self.given_up and self._is_wanted(block)

    def _run(self, blocks: Sequence[Block], report: Callable[[int], None]) -> None:
        given_up_in_a_row = 0
        for block, answer in self._started_pool().run(blocks, _checkpoint_needed, self._is_wanted):
            if isinstance(answer, BlockResult):
                self._store(block, answer)
                report(len(block.seeds))
                given_up_in_a_row = 0
                continue
            self._note_fault(block, answer)
            if not answer.final:
                continue
            if answer.part == worker_pool.SERVICE:
                self.dropped[block.identity] = answer.reason
                progress.say(f"{block.name} is left out of the ranking.")
                continue
            self.given_up[block.block_key] = len(block.seeds)
            given_up_in_a_row += 1
            if given_up_in_a_row == _MOST_GIVEN_UP_IN_A_ROW:
                raise Unfinished(f"The simulator keeps failing: {answer.summary}. {_where_to_look()}")

    def _store(self, block: Block, result: BlockResult) -> None:
        self._refuse_other_backend(block.task, result.setup)
        for warning in result.warnings - self._warned:
            progress.say(warning)
        self._warned |= result.warnings
        versions = result.setup.versions | {"embodia": code_version()}
        setup = result.setup.model_copy(update={"versions": versions})
        earlier = self._stored(block)  # there are some only if a planner failed in them
        for row in earlier:
            results.video_file(self.out, row).unlink(missing_ok=True)
        self.ledger.add(_entry(block, setup=setup, latencies=result.latencies), result.rows)
        self._ran.add(block.block_key)

    def _note_fault(self, block: Block, fault: Fault) -> None:
        """Record a fault in the ledger, and tell the user."""
        part = "policy" if fault.part == worker_pool.SERVICE else "simulator"
        self.ledger.add(_entry(block, fault=part, reason=redacted(fault.reason)))
        self._tracebacks.show(fault)
        then = "Giving up its episodes" if fault.final else "Trying again"
        progress.say(
            f"The {part} failed in {block.task}, from seed {block.seeds[0]}: {fault.summary}. {then}."
        )

    def _refuse_other_backend(self, task: str, now: Setup) -> None:
        before = self._setups[self._setup_keys[task]]
        if (before.backend, before.block_size) != (now.backend, now.block_size):
            raise InputError(
                f"{self.out} holds episodes of the back end {before.backend} in blocks of "
                f"{before.block_size}, and a worker here has {now.backend} and {now.block_size}. "
                "Their scenes differ, so choose another folder."
            )

    def _started_pool(self) -> WorkerPool:
        if self._pool is None:
            self._pool = self._start_pool()
        return self._pool

    def _start_pool(self) -> WorkerPool:
        if self._holds_models and cluster.is_private():  # elsewhere, each worker checks its own machine
            drivers.refuse_unusable_gpu()
        self._before_work()
        gpus = cluster.count("GPU")
        if self._beside_training:
            gpus = min(gpus, self._policy_workers or 1)
        return start_pool(
            partial(EvalWorker, self.out, self.planner),
            self.resolved_suite.worker_settings(self._compile),
            gpus=gpus,
            workers=self._workers,
            policy_workers=self._policy_workers if self._holds_models else 0,
            build_policy_worker=partial(ModelWorker, self.planner),
        )


def counting(bar: progress.Report) -> Callable[[int], None]:
    """Return a function that moves a progress bar on by the amount that it is given."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        bar(done)

    return advance


def _entry(block: Block, **outcome: Any) -> Entry:
    """Return the ledger's entry for one try at a block."""
    return Entry(
        identity=block.identity,
        task=block.task,
        variation=block.variation,
        first_seed=block.seeds[0],
        **outcome,
    )


def _checkpoint_needed(block: Block) -> str | None:
    """Return the key by which the pool groups blocks, so that workers seldom have to swap checkpoints."""
    return block.identity if isinstance(block.policy, StoredPolicy) else None


def _where_to_look() -> str:
    logs = f"Ray's logs are in {cluster.log_folder()}" if cluster.is_private() else "See the cluster's logs"
    return f"{logs}. Repeat the command to go on."
