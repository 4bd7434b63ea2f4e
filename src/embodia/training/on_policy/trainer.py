"""This module extends the trainer by rounds, each of which plays episodes and then learns from them.

With overlap, a round is ordered when the update before the previous one has ended:

    workers   round 1 (v0) | round 2 (v0) | round 3 (v1) | round 4 (v2)
    learner                | v0 -> v1     | v1 -> v2     | v2 -> v3
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import torch.distributed as dist
from torch import Tensor

from embodia.checkpoints import Checkpoint
from embodia.errors import InputError
from embodia.platform.cluster.ranks import from_first_rank
from embodia.platform.tensors import gather_rows
from embodia.training import unreadable
from embodia.training.data_mix import DataMix
from embodia.training.layout import Layout
from embodia.training.on_policy import assessing, minibatches
from embodia.training.on_policy.collector import Order
from embodia.training.on_policy.job import ReinforceJob, evaluations
from embodia.training.on_policy.minibatches import Minibatches
from embodia.training.on_policy.rounds import Rollouts
from embodia.training.on_policy.weights import Weights
from embodia.training.on_policy.workers import Played
from embodia.training.reinforcement.objective import Reinforcement, Transition
from embodia.training.source import SampleQueue, Stopped
from embodia.training.trainer import Trainer


class OnPolicyTrainer(Trainer):
    """This trainer learns from episodes that the policy has just played, and evaluates it by playing."""

    job: ReinforceJob
    objective: Reinforcement
    source: Minibatches

    def __init__(
        self,
        job: ReinforceJob,
        layout: Layout,
        objective: Reinforcement,
        rollouts: Rollouts,
        resume: Checkpoint | None = None,
    ) -> None:
        super().__init__(job, layout, objective, Minibatches(), resume)
        self._rollouts = rollouts
        self._settings = job.recipe.objective
        micro_batches = self.local_batch.micro_batches
        self._places = range(micro_batches[0].start, micro_batches[-1].stop)  # this rank's, in a batch
        self._ordered: deque[Order] = deque()  # the rounds that are under way, oldest first
        self._update: deque[list[Transition]] = deque()  # the minibatches that are left of the last round
        self._published: tuple[str, Weights | None] = ("", None)
        self._began_at: float | None = None  # by the monotonic clock, less the time of earlier starts
        self._demonstrations = None
        if job.data:
            self._demonstrations = SampleQueue(DataMix(job, layout, self.policy).batches(self.optimizer.done))

    @property
    def encoder(self) -> Reinforcement:
        return self.objective

    def _after_loading(self) -> None:
        self.objective.start(self.sharding)

    def close(self) -> None:
        super().close()
        self._rollouts.close()
        if self._demonstrations is not None:
            self._demonstrations.close()

    def step(self) -> dict[str, float]:
        """Take a step of the present update, or else the first on a new round, and return its metrics."""
        of_round = {}
        if not self._update:
            with self.groups.long_timeout():
                of_round = self._next_round()
        self.source.next = self._with_demonstrations(self._update.popleft())
        metrics = super().step()
        # The mean KL is known only once the step is taken, as a step never waits for the device.
        if not metrics["kl"] <= self._settings.kl_limit:  # a NaN ends the update too
            self._update.clear()
        assert self._began_at is not None
        self.source.seconds = time.monotonic() - self._began_at
        return metrics | of_round | {"seconds": self.source.seconds}

    def measure_held_out(self) -> dict[str, float]:
        """Evaluate a checkpoint that is due, without noise, on seeds that training never uses."""
        if not self.recipe.saves_at(self.optimizer.done) or not self.job.rollouts.eval_seeds:
            return {}
        with self.groups.long_timeout():
            return {"eval_success": self._finish_evaluation(self._order_evaluation())}

    def _next_round(self) -> dict[str, float]:
        """Keep the workers supplied, prepare the update on the oldest round, and return its metrics."""
        if self._began_at is None:
            self._begin()
        self._order_rounds()
        blocks = self._rollouts.collect(self._ordered.popleft(), meanwhile=self.saver.commit)
        self.source.rounds += 1
        metrics = self._count(blocks) | self._rollouts.wait_shares()
        self._update = deque(self._minibatches(blocks))
        self._forward_time.read()  # this resets it, so that the next step is not charged for the assessment
        return metrics

    def _begin(self) -> None:
        """Wait for the workers, and evaluate the policy that this start begins with unless that is done."""
        self._rollouts.wait_for_workers()
        self._began_at = time.monotonic() - self.source.seconds
        is_due = from_first_rank(dist.get_rank() == 0 and self._lacks_evaluation())
        if is_due and self.job.rollouts.eval_seeds:
            evaluation = self._order_evaluation()
            self._order_rounds()
            self._finish_evaluation(evaluation)

    def _lacks_evaluation(self) -> bool:
        # Before its first checkpoint a folder may have been used for another policy or suite.
        return not self.optimizer.done or self.optimizer.done not in evaluations(self.job.events)

    def _order_rounds(self) -> None:
        while len(self._ordered) < (2 if self.job.recipe.rollout.overlap else 1):
            number = self.source.rounds + len(self._ordered) + 1
            self._ordered.append(self._rollouts.order_round(number, self._weights("weights")))

    def _order_evaluation(self) -> Order:
        kind = "ema" if "ema" in self.optimizer.state else "weights"  # as a checkpoint acts
        return self._rollouts.order_evaluation(self._weights(kind))

    def _finish_evaluation(self, order: Order) -> float:
        """Wait for an evaluation, report it, and return the share of its episodes that succeeded."""
        successes = _successes(self._rollouts.collect(order, meanwhile=self.saver.commit))
        self.job.report(
            "evaluated", step=self.optimizer.done, successes=sum(successes), episodes=len(successes)
        )
        return fmean(successes)

    def _weights(self, kind: str) -> Weights | None:
        """Return the present "weights" or their "ema" as the workers get them, and publish them only once."""
        version = f"{kind} of step {self.optimizer.done}"
        if self._published[0] != version:
            self._published = (version, self._rollouts.publish(version, self._whole_tensors(kind)))
        return self._published[1]

    def _whole_tensors(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        """Gather the policy's trained tensors one at a time, in the precision that they act in."""
        if dist.get_rank() >= self.layout.shard:  # HSDP's first replica has them all
            return
        for name, dtype in self.acting_dtypes.items():
            whole, _ = gather_rows(
                self.optimizer.state[kind][name].to(dtype), self.optimizer.parameters[name]
            )
            yield name, whole

    def _count(self, blocks: Sequence[Played]) -> dict[str, float]:
        """Add a round to the run's totals, and return its metrics."""
        outcomes = [outcome for block in blocks for outcome in block.summary.outcomes]
        successes = _successes(blocks)
        self.source.episodes += len(outcomes)
        self.source.successes += sum(successes)
        if not self.source.successes and self._settings.reward == "success":
            self.job.report("no_success", step=self.optimizer.done, episodes=self.source.episodes)
        return {
            "round": self.source.rounds,
            "episodes": self.source.episodes,
            "success": fmean(successes),
            "reward": fmean(outcome.total(self._settings.reward) for outcome in outcomes),
            "episode_steps": fmean(len(outcome.rewards) for outcome in outcomes),
        }

    def _minibatches(self, blocks: Sequence[Played]) -> Iterator[list[Transition]]:
        """Yield this rank's part of each minibatch of the update on a round."""
        valid = assessing.valid_episodes(blocks)
        if not valid:
            raise Stopped(
                InputError(
                    f"The policy gave an action that is not finite in every episode of round "
                    f"{self.source.rounds}. Start a new run from a sound checkpoint, with a lower "
                    "optimizer.lr."
                )
            )
        informative = assessing.informative(valid, self._settings)
        # A round without information still takes one step, on no advantage, so that every run ends.
        episodes = informative or valid[:1]
        epochs = self._settings.epochs if informative else 0
        batch = self.recipe.batch
        decisions = sum(len(episode.outcome.starts) for episode in episodes)
        stretches = minibatches.stretches(decisions, batch, self._places)
        own = range(stretches[0].start, stretches[-1].stop)
        transitions = assessing.transitions(episodes, own, self.objective, self.layout.micro_batch)
        seed = (self.recipe.seed, self.source.rounds)
        for positions in minibatches.draw(decisions, batch, self._places, epochs, seed):
            yield [transitions[position] for position in positions]

    def _with_demonstrations(self, transitions: list[Transition]) -> list[Transition]:
        if self._demonstrations is None:
            return transitions
        with unreadable.agreeing():
            samples = self._demonstrations.take(len(transitions))
        pairs = zip(transitions, samples, strict=True)
        return [replace(transition, demonstration=sample) for transition, sample in pairs]


def _successes(blocks: Sequence[Played]) -> list[bool]:
    return [outcome.first_success is not None for block in blocks for outcome in block.summary.outcomes]
