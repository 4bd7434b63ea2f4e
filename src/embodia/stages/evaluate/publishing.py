"""This module writes an evaluation's results and report, and records them in MLflow."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from embodia.eval import report, results
from embodia.eval.eval_policy import EvalPolicy
from embodia.eval.verdict import Verdict, short_names
from embodia.lineage import records
from embodia.platform import progress, tracking
from embodia.platform.redaction import redacted
from embodia.platform.storage.files import read_stored, write_json
from embodia.platform.tracking import registry
from embodia.stages.evaluate.runner import Runner
from embodia.stages.evaluate.scheduling import Scored


class Publisher(ExitStack):
    """The publisher starts its MLflow run only when there is something new, so a repeat leaves no trace."""

    def __init__(self, out: Path, suite_name: str, parameters: Mapping[str, Any]) -> None:
        super().__init__()
        self._out = out
        self._suite_name = suite_name
        self._parameters = parameters
        self._run: tracking.Run | None = None
        self._tracked: set[str] = set()  # the policies whose scores MLflow has
        summary = out / results.SUMMARY
        self._earlier = read_stored(summary, Verdict) if summary.exists() else None

    @property
    def has_tracked(self) -> bool:
        return self._run is not None

    def tracked_run(self) -> tracking.Run:
        """Return the MLflow run, and start it if this is its first use."""
        if self._run is None:
            self._run = self.enter_context(tracking.run("eval", self._parameters))
        return self._run

    def publish(
        self, runner: Runner, policies: Sequence[EvalPolicy], verdict: Verdict, scored: Scored
    ) -> Verdict:
        """Complete the verdict with how it came about, and write it, its videos and its report."""
        ledger = runner.ledger
        suite = runner.arena.suite
        faults = Counter(entry.fault for entry in ledger.entries)
        ranked = [policy for policy in policies if scored.get(policy.name)]
        verdict = verdict.model_copy(
            update={
                "setups": ledger.setups(),
                "faults": {part: faults[part] for part in ("simulator", "policy")},
                "missing_episodes": sum(runner.given_up.values()),
                "suite_name": self._suite_name,
                "suite": redacted(suite.model_dump(mode="json")),
                "policies": {policy.name: records.of_policy(policy) for policy in ranked},
                "overrides": {policy.name: policy.overrides for policy in ranked if policy.overrides},
            }
        )
        ledger.tidy()
        write_json(self._out / results.SUMMARY, verdict)
        filmed = report.worth_a_film(verdict, scored, suite.videos)
        runner.film(filmed)
        runs = {policy.name: policy.run for policy in policies if policy.run}
        report.write(self._out, verdict, scored, ledger.entries, filmed, runs)
        if verdict != self._earlier or self.has_tracked:
            _track(self.tracked_run(), policies, verdict, self._out, self._tracked)
        return verdict


def _track(
    run: tracking.Run, field: Sequence[EvalPolicy], verdict: Verdict, out: Path, done: set[str]
) -> None:
    """A curve over training steps for each task and variation, and for each source if there are several."""
    sources = {entrant.name: str(entrant.run or entrant.name) for entrant in field}
    labels = short_names(sources.values())
    varied = len({score.variation for score in verdict.scores}) > 1
    points = []
    for score in (score for score in verdict.scores if score.checkpoint not in done):
        parts = [labels[sources[score.checkpoint]]] * (len(labels) > 1) + [
            score.task,
            *[score.variation] * varied,
        ]
        name = "/".join(part.replace("/", "-") for part in parts)
        at_end = None if score.successes_at_end is None else score.successes_at_end / score.episodes
        points.append((score.step or 0, {f"success/{name}": score.rate, f"success_at_end/{name}": at_end}))
    _link(run, verdict, out, done)
    done.update(sources)
    best = {"best/success": verdict.ranking[0].rate} | {
        f"faults/{part}": n for part, n in verdict.faults.items()
    }
    run.log_metrics([*points, (0, best)])
    for name in (results.SUMMARY, report.REPORT):
        run.log_file(out / name)


def _link(run: tracking.Run, verdict: Verdict, out: Path, done: set[str]) -> None:
    """From the scores to the model versions and their data, and from each version to its score."""
    title, new = verdict.suite_name, [policy for name, policy in verdict.policies.items() if name not in done]
    trainings = [one.training for policy in new for one in policy.ancestry() if one.training]
    records.log_data(run, [data for training in trainings for data in training.data], "training")
    for standing in verdict.ranking:
        policy = verdict.policies[standing.checkpoint]
        score = {"success": f"{standing.rate:.3f}", "ci95": "{:.3f} to {:.3f}".format(*standing.ci95)}
        best = standing.verdict == "best"
        overrides = verdict.overrides.get(standing.checkpoint, {})
        # A score under other inference settings must not replace the checkpoint's own.
        label = ".".join([title, *(f"{key.rpartition('.')[2]}_{value}" for key, value in overrides.items())])
        if best or standing.checkpoint not in done:
            tags = {f"success.{label}": score["success"], f"results.{label}": out}
            records.register(run, policy, tags, f"The best solves {standing.rate:.0%}" if best else "")
        if best and verdict.selected and not verdict.missing_episodes:
            tags = records.version_tags(policy) | score | overrides | {"results": out}
            run.register(title, tags, alias=registry.BEST)
            progress.say(f"In MLflow's registry, {registry.model_name(title)}@{registry.BEST} is the winner.")
