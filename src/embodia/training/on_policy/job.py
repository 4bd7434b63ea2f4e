"""This module defines the job of ranks that learn by reinforcement."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from embodia.checkpoints.policy_ref import StoredPolicy
from embodia.embodiment import Embodiment
from embodia.platform.storage.files import Journal
from embodia.policies.profile import Profile
from embodia.policies.workload import Workload
from embodia.rollout.workers import WorkerSettings
from embodia.training.job import TrainJob
from embodia.training.on_policy.recipe import ReinforceRecipe
from embodia.training.recipe import Recipe


@dataclass(frozen=True)
class RolloutPlan:
    """This plan says what the rollout workers play, and where they run."""

    policy: StoredPolicy  # which workers load, and whose trained tensors the learner's then replace
    robot: tuple[int, Embodiment]  # the policy's robot that drives all tasks, and its index
    profile: Profile | None  # of the data that this robot was trained on
    cells: Sequence[tuple[str, str]]  # each a task and a variation
    setup_keys: Mapping[str, str]  # by task, as in `ResolvedSuite`
    eval_seeds: range
    reserved_seeds: Sequence[range]  # that training must not use
    settings: WorkerSettings
    workers: int | None = None  # with 0, the first rank plays the episodes itself
    gpus: int = 0


@dataclass(frozen=True, kw_only=True)
class ReinforceJob(TrainJob):
    """This job's samples come from rollouts. It has data sets only to anchor the policy to them."""

    recipe: ReinforceRecipe
    rollouts: RolloutPlan

    STAGE = "reinforce"
    SAMPLES = "decisions"

    def workload_of(self, recipe: Recipe) -> Workload:
        _, embodiment = self.rollouts.robot
        return recipe.workload(self.spec, embodiment)


def evaluations(events: Journal) -> dict[int, float]:
    """Return the share of successes in each of a run's evaluations, by step."""
    evaluated = [event for event in events.unread() if event["event"] == "evaluated"]
    return {event["step"]: event["successes"] / event["episodes"] for event in evaluated}
