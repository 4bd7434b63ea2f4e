"""This module holds the reinforce stage, which improves a trained policy by practice in a simulator."""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embodia import checkpoints, simulators
from embodia.checkpoints import resuming
from embodia.checkpoints.policy_ref import PlannedPolicy, StoredPolicy, recorded_profile
from embodia.checkpoints.resolve import checkpoint_behind, resolve_stored
from embodia.datasets.dataset import Dataset
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.eval.eval_policy import EvalPolicy, matching_robots
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.suite import Suite
from embodia.lineage import records
from embodia.platform import cluster, progress
from embodia.platform.config import settings
from embodia.platform.config.inputs import Inputs
from embodia.platform.redaction import redacted
from embodia.platform.storage.files import Journal, location
from embodia.platform.storage.output import claim
from embodia.policies.base_model import digest
from embodia.policies.workload import Workload
from embodia.rollout.disturbances import conditions
from embodia.schema import stable_dump
from embodia.stages.protocol import StageResult
from embodia.stages.reinforce import demonstrations, gpus
from embodia.stages.train import runs
from embodia.stages.train.stage import settle_data
from embodia.training.estimate import layouts
from embodia.training.job import EVENTS, METRICS
from embodia.training.on_policy.job import ReinforceJob, RolloutPlan, evaluations
from embodia.training.on_policy.recipe import ReinforceRecipe, load_recipe

if TYPE_CHECKING:
    from embodia.stages.train.launching import Launch

_KEYS_FOR_SCORING_ONLY = {"episodes", "seed", "videos", "timeout"}  # of a suite


@dataclass
class Reinforce:
    """This stage improves a trained policy by reinforcement learning, in the tasks of a suite."""

    recipe_name: str | Path
    model: str | Path | StoredPolicy | PlannedPolicy
    suite_name: str | Path
    card: str | None = None
    embodiment: str | None = None
    workers: int | None = None  # the ranks that learn
    rollout_workers: int | None = None  # with 0, the first rank plays the episodes itself
    nodes: int | None = None
    gpus_per_node: int | None = None
    rollout_gpus: int | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    suite_overrides: Mapping[str, Any] = field(default_factory=dict)

    def inputs(self) -> Inputs:
        suite = stable_dump(self.suite, exclude=_KEYS_FOR_SCORING_ONLY)
        identity = self.start.identity if isinstance(self.start, StoredPolicy) else None
        return self.recipe.essentials().plus(
            {"starting policy": identity, "embodiment": self.embodiment, "suite": suite}
        )

    def check(self) -> None:
        ranks = self.ranks
        self._refuse_bad_input()
        if ranks and isinstance(self.start, StoredPolicy):
            layouts.check(self.recipe, self.workload, ranks)

    def run(self, out: str | Path) -> StageResult:
        asked_at = time.time()
        wanted = self.ranks
        self._refuse_bad_input()
        from embodia.stages.train import starting

        division = gpus.Division(wanted)
        if self.rollout_workers != 0 and not runs.is_finished(location(out), self.recipe):
            division = gpus.divide(cluster.count("GPU"), wanted, self.rollout_gpus, cluster.is_private())
        # Only Ray can keep the rollout workers off a rank's GPU.
        on_ray = bool(division.rollout_gpus) and not division.shared
        run = partial(self._run, out, division, asked_at)
        result = starting.start(run, division.ranks, self.gpus_per_node, on_ray)
        return result or StageResult(location(out), reused=False)

    @cached_property
    def start(self) -> StoredPolicy | PlannedPolicy:
        """The policy to improve."""
        if isinstance(self.model, StoredPolicy | PlannedPolicy):
            return self.model
        return resolve_stored(str(self.model), card=self.card, embodiment=self.embodiment)

    @cached_property
    def recipe(self) -> ReinforceRecipe:
        """The recipe, with the overrides and with what it takes from the starting policy."""
        settings.locate("recipe", self.recipe_name)  # a mistyped name is told before a model is downloaded
        return load_recipe(self.recipe_name, self.overrides, self.start)

    @cached_property
    def suite(self) -> Suite:
        """The suite, with the overrides applied."""
        return settings.load("suite", self.suite_name, Suite, self.suite_overrides)

    @cached_property
    def workload(self) -> Workload:
        """What learning will cost, estimated without the model's weights."""
        _, embodiment = self._robot
        return self.recipe.workload(self._policy.spec, embodiment)

    @property
    def ranks(self) -> int | None:
        """The number of ranks that the user asked for, if any."""
        return runs.ranks_asked_for(self.workers, self.nodes, self.gpus_per_node)

    @cached_property
    def _resolved_suite(self) -> ResolvedSuite:
        return ResolvedSuite.open(self.suite)

    @cached_property
    def _robot(self) -> tuple[int, Embodiment]:
        """The policy's robot that drives all tasks, and its index. A minibatch cannot mix two robots."""
        suite = self._resolved_suite
        robots = matching_robots(self.start.name, self.start.embodiments, suite.embodiments, suite.options)
        (first_task, robot), *others = robots.items()
        for task, other in others:
            if other != robot:
                raise InputError(
                    f"{first_task} and {task} need different robots of {self.start.name}, and a run of "
                    "reinforcement learning improves one. Give each robot a suite and a run of its own."
                )
        return robot

    @property
    def _stored(self) -> StoredPolicy:
        assert isinstance(self.start, StoredPolicy), "a planned policy can only be checked"
        return self.start

    @cached_property
    def _policy(self) -> StoredPolicy:
        """The policy as the ranks and the workers build it. The starting checkpoint is part of its base."""
        start = self._stored
        recipe = self.recipe
        spec = start.checkpoint.as_base() if start.checkpoint else start.spec
        spec = spec.model_copy(update={"settings": stable_dump(recipe.policy)})
        return replace(
            start,
            identity=digest([start.identity, spec.settings, recipe.precision]),
            past=recipe.policy.window.past,
            spec=spec,
            precision=recipe.precision,
            checkpoint=None,
        )

    @cached_property
    def _demonstrations(self) -> list[Dataset]:
        if self.recipe.objective.anchor != "demonstrations" or isinstance(self.start, PlannedPolicy):
            return []
        return demonstrations.of_policy(self.start.name, checkpoint_behind(self.start.name))

    def _refuse_bad_input(self) -> None:
        """Check the recipe, the policy and the suite against each other, before any process starts."""
        self.inputs()
        _ = self._robot, self._demonstrations
        if cluster.under_torchrun() and self.rollout_workers != 0:
            raise InputError(
                "Rollout workers run on Ray, which ranks of torchrun cannot share. Start the command without "
                "torchrun, or give --rollout-workers 0."
            )
        for task, variation in self._resolved_suite.cells:
            with closing(simulators.create(task, self.suite.simulator)) as simulator:
                if conditions(simulator, variation).latency is not None:
                    raise InputError(
                        f"Reinforcement learning cannot use the variation {variation}, under which the robot "
                        f"plays other rows of a chunk than the first. Take it out of {self.suite_name}."
                    )

    def _run(
        self, out: str | Path, division: gpus.Division, asked_at: float, ranks: int | None, launch: "Launch"
    ) -> StageResult:
        """Claim the folder, and learn with `launch` unless the run is already finished."""
        advice = f"To go on from its weights with these changes, give a new --out and --model {out}"
        with claim(out, "reinforce", self.inputs(), work=checkpoints.FOLDER, advice=advice) as out:
            reused = runs.is_finished(out, self.recipe)
            if not reused:
                if ranks:
                    layouts.check(self.recipe, self.workload, ranks)
                for phrase in EvalPolicy.of(self._stored, self._resolved_suite.embodiments).conversions:
                    progress.say(f"Converted between the policy and the simulator: {phrase}.")
                job = replace(self.plan_job(out, division), asked_at=asked_at)
                runs.launch_tracked(job, launch, {"suite_name": self.suite_name, "suite": job.lineage.suite})
            return StageResult(out, reused, _summary(out))

    def plan_job(self, out: Path, division: gpus.Division) -> ReinforceJob:
        """Settle what the ranks of a new or resumed run are told."""
        recipe = self.recipe
        saved = resuming.readable(out)
        so_far = saved[-1].manifest.training if saved else None
        data = settle_data(recipe, self._demonstrations, out, so_far)
        lineage = records.of_training(str(self.recipe_name), recipe, data.records, out, so_far)
        suite = {"suite_name": str(self.suite_name), "suite": redacted(self.suite.model_dump(mode="json"))}
        plays_beside_rank = division.shared or self.rollout_workers == 0
        return ReinforceJob(
            recipe=recipe,
            spec=self._policy.spec,
            workload=self.workload,
            **data.for_job(),
            lineage=lineage.model_copy(update=suite),
            run=out,
            asked_at=time.time(),
            reserved_gpu_bytes=gpus.bytes_for_rollouts(recipe, self.workload) if plays_beside_rank else 0,
            rollouts=self._plan_rollouts(division.rollout_gpus),
        )

    def _plan_rollouts(self, gpu_count: int) -> RolloutPlan:
        recipe = self.recipe
        suite = self.suite
        workers = self._resolved_suite.worker_settings(compile=None if recipe.compile else False)
        if recipe.objective.reward == "success":
            workers = replace(workers, end_at_success=True)  # nothing more can be earned
        else:
            # If a success cut off the rewards of later steps, the policy would learn to avoid it.
            options = _options_for_rewards(suite) | dict(workers.options)
            workers = replace(workers, options=options, end_at_success=False)
        episodes = suite.episodes if recipe.rollout.eval_episodes is None else recipe.rollout.eval_episodes
        eval_seeds = range(suite.seed, suite.seed + episodes)
        _, embodiment = self._robot
        return RolloutPlan(
            policy=self._policy,
            robot=self._robot,
            profile=recorded_profile(self._stored, embodiment),
            cells=self._resolved_suite.cells,
            setup_keys=self._resolved_suite.setup_keys,
            eval_seeds=eval_seeds,
            reserved_seeds=(eval_seeds, suite.seeds, suite.fresh_seeds),
            settings=workers,
            workers=self.rollout_workers,
            gpus=gpu_count,
        )


def _options_for_rewards(suite: Suite) -> dict[str, Any]:
    """Return the options under which the suite's simulators compute their rewards."""
    options: dict[str, Any] = {}
    for task in suite.tasks:
        with closing(simulators.create(task, suite.simulator)) as simulator:
            options |= getattr(simulator, "with_rewards", {})
    return options


def _summary(out: Path) -> dict[str, Any]:
    summary = runs.summary(out)
    step = summary["step"]
    rows = [row for row in Journal(out / METRICS).unread() if "episodes" in row and row["step"] <= step]
    success_by_step = evaluations(Journal(out / EVENTS))
    return summary | {
        "episodes": rows[-1]["episodes"] if rows else None,
        "success_before": success_by_step.get(0),
        "success_after": success_by_step.get(step),
    }
