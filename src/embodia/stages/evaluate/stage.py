"""This module holds the eval stage, which runs policies on the same seeds of a simulator, and ranks them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from embodia.checkpoints import planner_ref
from embodia.checkpoints.policy_ref import PlannedPolicy, PolicyRef
from embodia.errors import InputError, Unfinished
from embodia.eval.eval_policy import EvalPolicy, matching_robots
from embodia.eval.planner import EvalAskingSettings, EvalPlanner
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.suite import Suite
from embodia.platform import progress
from embodia.platform.config import settings
from embodia.platform.storage.files import location
from embodia.platform.storage.output import claim
from embodia.policies import inference, planning_settings
from embodia.policies.remote.client import ServedPolicy
from embodia.schema import stable_dump
from embodia.stages.evaluate import revised_suites, scheduling
from embodia.stages.evaluate.eval_policies import PolicyFinder
from embodia.stages.evaluate.publishing import Publisher
from embodia.stages.evaluate.runner import Runner
from embodia.stages.protocol import StageResult
from embodia.wording import counted

type _Policy = str | Path | PolicyRef | PlannedPolicy


@dataclass
class Evaluate:
    """This stage scores policies on a suite.

    `overrides` holds keys of the suite, and `policy.KEY` and `planner.KEY` ones.
    """

    policies: Sequence[_Policy]
    suite_name: str | Path
    card: str | None = None
    embodiment: str | None = None
    workers: int | None = None
    policy_workers: int | None = None
    select: bool = False
    watch: bool = False
    replay: str | Path | None = None
    compile: bool | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    planner: str | Path | None = None

    def inputs(self) -> dict[str, Any]:
        """A repeat may change the episodes and the policies, because rows go by a policy's identity."""
        return stable_dump(self.suite, exclude={"episodes", "videos", "timeout"}) | {
            "replay": self.replay and location(self.replay),
            "card": self.card,
            "embodiment": self.embodiment,
            **self.planner_inputs,
        }

    def check(self) -> None:
        self._check_options()
        _ = self._planner
        for policy in self.policies:
            if isinstance(policy, PlannedPolicy):
                inference.changed_values(policy.settings, self.policy_overrides)
                suite = self.resolved_suite
                matching_robots(policy.name, policy.embodiments, suite.embodiments, suite.options)
        if not self.watch:  # a run that is watched need not exist yet
            _ = self._found_policies

    def run(self, out: str | Path) -> StageResult:
        earlier_options = revised_suites.as_begun(self.suite_name, self.overrides, out)
        if earlier_options:
            return replace(self, overrides={**self.overrides, **earlier_options}).run(out)
        self.check()
        rounds = self._finder.watch(self._names) if self.watch else iter([self._found_policies])
        with claim(out, "eval", self.inputs()) as out, ExitStack() as stack:
            parameters = self.inputs() | self.suite.model_dump() | self.policy_overrides
            parameters |= {
                "suite": self.suite_name,
                "policies": self._names,
                "out": out,
                "select": self.select,
                **({"planner.name": self._planner.record.name} if self._planner else {}),
            }
            publisher = stack.enter_context(Publisher(out, Path(self.suite_name).stem, parameters))
            runner = Runner(
                self.resolved_suite,
                out,
                self.workers,
                self.policy_workers,
                before_work=publisher.tracked_run,
                beside_training=self.watch,
                compile=self.compile,
                planner=self._planner,
            )
            stack.enter_context(closing(runner))
            summary = self._score(rounds, runner, publisher)
            return StageResult(out, not publisher.has_tracked, summary)

    def with_policies(self, policies: Sequence[_Policy]) -> Self:
        """Return this stage for other policies, without reading the suite again."""
        stage = copy.copy(self)
        stage.policies = policies
        vars(stage).pop("_found_policies", None)
        return stage

    @cached_property
    def suite(self) -> Suite:
        _, not_for_policy = inference.split_overrides(self.overrides)
        _, own = settings.split_section(planning_settings.SECTION, not_for_policy)
        return settings.load("suite", self.suite_name, Suite, own)

    @cached_property
    def resolved_suite(self) -> ResolvedSuite:
        resolved = ResolvedSuite.open(self.suite, as_recorded=bool(self.replay))
        if not self.replay:
            return resolved
        from embodia.datasets.dataset import Dataset
        from embodia.eval.recorded_scenes import with_recorded_scenes

        return with_recorded_scenes(resolved, Dataset(self.replay))

    @property
    def policy_overrides(self) -> dict[str, Any]:
        """The inference settings for policies that are given by name."""
        return inference.split_overrides(self.overrides)[0]

    @property
    def planner_inputs(self) -> dict[str, Any]:
        """What binds results to the planner. Without one there is nothing, as in earlier releases."""
        return self._planner.record.inputs if self._planner else {}

    @cached_property
    def _planner(self) -> EvalPlanner | None:
        if self.planner is None:
            planning_settings.refuse_without_planner(self.overrides)
            return None
        chosen = settings.of_section(planning_settings.SECTION, EvalAskingSettings, self.overrides)
        return EvalPlanner.open(str(self.planner), chosen, self.resolved_suite)

    @property
    def _names(self) -> list[str]:
        return [str(policy) if isinstance(policy, str | Path) else policy.name for policy in self.policies]

    @property
    def _finder(self) -> PolicyFinder:
        return PolicyFinder(self.resolved_suite, self.card, self.embodiment, self.policy_overrides)

    def _check_options(self) -> None:
        if self.replay and (self.select or self.watch):
            raise InputError("--replay has nothing to select or to watch. Leave those flags out.")
        if self.replay and self.planner:
            raise InputError(
                "--replay takes recorded actions, which no subtask changes. Leave --planner out."
            )
        if not (self.policies or self.replay):
            raise InputError("Name a checkpoint, a run or a policy server, or a data set with --replay.")

    def _check_served_planners(self, policies: Sequence[EvalPolicy]) -> None:
        refs = [policy.policy for policy in policies]
        if self.planner:
            planner_ref.refuse_second_planner(refs)
        for ref in refs:
            if isinstance(ref, ServedPolicy) and ref.planner:
                progress.say(
                    f"warning: {ref.name} asks its planner by the clock, so its results do not repeat. Serve "
                    "the policy alone, and give --planner here."
                )

    @cached_property
    def _found_policies(self) -> list[EvalPolicy]:
        if self.replay:
            return self._finder.replays(self.replay, self._names)
        return self._finder.find([one for one in self.policies if not isinstance(one, PlannedPolicy)])

    def _score(
        self, rounds: Iterator[list[EvalPolicy]], runner: Runner, publisher: Publisher
    ) -> dict[str, Any]:
        """Score each round of policies, of which only --watch has more than one, and return the summary."""
        for policies in rounds:
            self._check_served_planners(policies)
            runner.prepare(policies)
            if self.watch or not self.select:
                verdict = publisher.publish(runner, policies, *scheduling.score_all(runner, policies))
            if self.watch:
                runner.release_gpus()
        if self.select:
            verdict = publisher.publish(runner, policies, *scheduling.select(runner, policies))
        if verdict.missing_episodes:
            raise Unfinished(
                f"After repeated faults, the results in {runner.out} lack "
                f"{counted('episode', verdict.missing_episodes)}. Repeat the command to try again."
            )
        return verdict.model_dump(mode="json")
