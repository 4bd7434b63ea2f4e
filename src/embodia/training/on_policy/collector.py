"""This module orders episodes from the rollout workers, and collects what came of them, on the first rank."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from itertools import batched
from typing import Any, NamedTuple

from torch import Tensor

from embodia.arithmetic import ceil_div
from embodia.errors import Unfinished
from embodia.platform.cluster import objects
from embodia.platform.cluster.background import BackgroundPool, InThisProcess, Jobs
from embodia.platform.cluster.faults import SERVICE, Fault, Tracebacks
from embodia.platform.redaction import redacted
from embodia.rollout.workers import start_pool, usual_workers
from embodia.training.on_policy import episodes, weights
from embodia.training.on_policy.episodes import Cell, Episode
from embodia.training.on_policy.job import ReinforceJob
from embodia.training.on_policy.weights import Weights
from embodia.training.on_policy.workers import Block, LearningPolicyWorker, Played, RolloutWorker, WarmUp

_MOST_GIVEN_UP = 2  # blocks of one order, at which the run ends


class Ticket(NamedTuple):
    """A ticket is a job that the workers have been given, and its result to come."""

    job: Block | WarmUp
    result: Future[Any]


type Order = list[Ticket]


class Collector:
    """The collector starts the rollout workers. They work through its orders while the ranks learn."""

    def __init__(self, job: ReinforceJob) -> None:
        """Start the workers, and return at once."""
        self._job = job
        self._recipe = job.recipe
        self._plan = job.rollouts
        self._tracebacks = Tracebacks(self._say)
        self._warned: set[str] = set()
        self._seconds_per_episode: dict[Cell, float] = {}
        self.jobs = self._start_workers()
        tasks = {self._plan.setup_keys[task]: task for task, _ in reversed(self._plan.cells)}
        # Only a worker can tell a simulator's block size. The others warm up meanwhile, each on a job.
        self._setups = {key: self._submit(WarmUp(task, self._plan.policy)) for key, task in tasks.items()}
        for _ in range(len(tasks), self.jobs.size):
            self._submit(WarmUp(self._plan.cells[0][0], self._plan.policy))

    @property
    def warm_up(self) -> Order:
        """The jobs that must be done before any episodes can be ordered."""
        return list(self._setups.values())

    def close(self) -> None:
        """End the workers."""
        self.jobs.close()

    def publish(self, version: str, tensors: Iterable[tuple[str, Tensor]]) -> Weights:
        """Put a version of the trained tensors where the workers can read it."""
        return weights.publish(version, tensors, objects.Local if self._plan.workers == 0 else objects.put)

    def order_round(self, number: int, weights: Weights) -> Order:
        """Order the episodes of a round, in which the policy explores."""
        recipe = self._recipe
        plan = self._plan
        group_size = recipe.objective.group_size
        groups = recipe.rollout.episodes // group_size
        by_cell = episodes.of_round(recipe.seed, number, groups, group_size, plan.cells, plan.reserved_seeds)
        workers_per_cell = ceil_div(self.jobs.size, len(by_cell))
        blocks = {
            cell: episodes.in_blocks(own, self._block_size(cell), workers_per_cell)
            for cell, own in by_cell.items()
        }
        return self._order(blocks, weights, explores=True)

    def order_evaluation(self, weights: Weights) -> Order:
        """Order episodes without exploration. They have the seeds and the blocks that `eval` would use."""
        chosen = [Episode(scene_seed=seed, noise_seed=seed, group=seed) for seed in self._plan.eval_seeds]
        blocks = {cell: list(batched(chosen, self._block_size(cell))) for cell in self._plan.cells}
        return self._order(blocks, weights, explores=False)

    def is_done(self, order: Order, seconds: float) -> bool:
        """Wait at most `seconds` for an order. Tell the user of faults, and raise if they are too many."""
        self.jobs.wait([ticket.result for ticket in order], seconds)
        done = [ticket for ticket in order if ticket.result.done()]
        self._say_faults()
        for notice in self.jobs.notices():
            self._say(f"No episodes are being played. {notice}")
        given_up = [ticket for ticket in done if _is_given_up(ticket)]
        needs_all = isinstance(order[0].job, WarmUp)
        if len(given_up) >= (1 if needs_all else min(_MOST_GIVEN_UP, len(order))):
            job, result = given_up[-1]
            fault = result.result()
            raise Unfinished(
                f"The {_part(fault)} keeps failing in {job.task}: {fault.summary}. "
                "Repeat the command to go on."
            )
        return len(done) == len(order)

    def results(self, order: Order) -> list[Played]:
        """Return the blocks of an order that is done, without any that was given up."""
        results = []
        for block, result in order:
            played = result.result()
            if isinstance(played, Fault) or not isinstance(block, Block):
                continue
            self._seconds_per_episode[block.task, block.variation] = played.summary.seconds / len(block.seeds)
            for warning in played.summary.warnings - self._warned:
                self._warned.add(warning)
                self._say(warning)
            results.append(played)
        return results

    def _start_workers(self) -> Jobs:
        plan = self._plan
        if plan.workers == 0:
            return InThisProcess(RolloutWorker(plan.settings))
        pool = start_pool(
            RolloutWorker,
            plan.settings,
            gpus=plan.gpus,
            workers=plan.workers or min(usual_workers(plan.gpus), self._recipe.rollout.episodes),
            policy_workers=None,
            build_policy_worker=LearningPolicyWorker,
            beside_ranks=True,
        )
        # Workers that share a policy worker must play one version together. Any others take blocks in order.
        return BackgroundPool(pool, key=_version if plan.gpus else lambda _: None)

    def _submit(self, job: Block | WarmUp) -> Ticket:
        return Ticket(job, self.jobs.submit(job))

    def _block_size(self, cell: Cell) -> int:
        task, _ = cell
        size = self._setups[self._plan.setup_keys[task]].result.result().block_size
        return min(size, self._recipe.rollout.block or size)

    def _order(
        self, by_cell: Mapping[Cell, Sequence[Sequence[Episode]]], weights: Weights, explores: bool
    ) -> Order:
        """Submit blocks, the longest first, so that the workers end together. Tickets keep their order."""
        blocks = [
            Block(
                task,
                variation,
                seeds=tuple(episode.scene_seed for episode in block),
                noise_seeds=tuple(episode.noise_seed for episode in block),
                groups=tuple(episode.group for episode in block),
                robot=self._plan.robot,
                policy=self._plan.policy,
                profile=self._plan.profile,
                keep_observations=explores,
                asks_at_time_limit=self._recipe.objective.has_critic,
                weights=weights,
                objective=self._recipe.objective if explores else None,
            )
            for (task, variation), own in by_cell.items()
            for block in own
        ]
        longest_first = sorted(blocks, key=self._expected_seconds, reverse=True)
        tickets = {id(block): self._submit(block) for block in longest_first}
        return [tickets[id(block)] for block in blocks]

    def _expected_seconds(self, block: Block) -> float:
        """Estimate how long a block takes. A cell that has not been timed counts as the slowest."""
        slowest = max(self._seconds_per_episode.values(), default=1)
        return len(block.seeds) * self._seconds_per_episode.get((block.task, block.variation), slowest)

    def _say(self, message: str) -> None:
        """Have the launcher tell the user, who does not see what a rank prints."""
        self._job.report("notice", message=redacted(message))

    def _say_faults(self) -> None:
        for job, fault in self.jobs.faults():
            self._tracebacks.show(fault)
            then = "Giving up its episodes" if fault.final else "It is replaced, and tries again"
            self._say(f"The {_part(fault)} failed in {job.task}: {fault.summary}. {then}.")


def _part(fault: Fault) -> str:
    return "policy" if fault.part == SERVICE else "simulator"


def _is_given_up(ticket: Ticket) -> bool:
    return isinstance(ticket.result.result(), Fault)


def _version(job: Block | WarmUp) -> Hashable:
    return job.weights.version if isinstance(job, Block) else None
