"""This module writes an evaluation's results and report, and records them in MLflow."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from embodia.eval import report, results
from embodia.eval.error_verdict import ErrorVerdict
from embodia.eval.eval_policy import EvalPolicy
from embodia.eval.trials import TrialVerdict
from embodia.eval.verdict import PlannerRecord, Standing, Verdict, short_names
from embodia.lineage import records
from embodia.platform import progress, tracking
from embodia.platform.redaction import redacted
from embodia.platform.storage.files import read_stored, write_json
from embodia.platform.tracking import registry
from embodia.policies.lineage import DataRecord, PolicyRecord
from embodia.realtime.plan import Tally
from embodia.schema import stable_dump
from embodia.stages.evaluate.runner import Runner
from embodia.stages.evaluate.scheduling import Scored

_LONGEST_LABEL = 100  # characters


class Publisher(ExitStack):
    """The publisher starts its MLflow run only when there is something new, so a repeat leaves no trace."""

    def __init__(self, out: Path, suite_name: str, parameters: Mapping[str, Any]) -> None:
        super().__init__()
        self._out = out
        self._suite_name = suite_name
        self._parameters = parameters
        self._run: tracking.Run | None = None
        self._logged: set[str] = set()  # the policies whose scores MLflow has
        summary = out / results.SUMMARY
        self._earlier_verdict = read_stored(summary, Verdict) if summary.exists() else None

    @property
    def has_tracked(self) -> bool:
        """Whether an MLflow run was started, which means that this evaluation did something new."""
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
        suite = runner.resolved_suite.suite
        faults = Counter(entry.fault for entry in ledger.entries)
        ranked = [policy for policy in policies if scored.get(policy.name)]
        verdict = verdict.model_copy(
            update={
                "setups": ledger.setups(),
                "faults": {part: faults[part] for part in ("simulator", "policy")},
                "missing_episodes": sum(runner.given_up.values()),
                "suite_name": self._suite_name,
                "suite": redacted(stable_dump(suite)),
                "policies": {policy.name: records.of_policy(policy) for policy in ranked},
                "overrides": {policy.name: policy.overrides for policy in ranked if policy.overrides},
                "conversions": {one.name: list(one.conversions) for one in ranked if one.conversions},
                "planner": _planner_record(runner, scored),
            }
        )
        ledger.tidy()
        write_json(self._out / results.SUMMARY, verdict)
        video_rows = report.episodes_to_show(verdict, scored, suite.videos)
        runner.render_videos(video_rows)
        runs = {policy.name: policy.run for policy in policies if policy.run}
        report.write(self._out, verdict, scored, ledger.entries, video_rows, runs)
        if verdict != self._earlier_verdict or self.has_tracked:
            _log_to_mlflow(self.tracked_run(), policies, verdict, self._out, self._logged)
        return verdict


def _planner_record(runner: Runner, scored: Scored) -> PlannerRecord | None:
    if runner.planner is None:
        return None
    answers = Tally.total(row.plan.answers for rows in scored.values() for row in rows if row.plan)
    return runner.planner.record.model_copy(update={"answers": answers})


def _log_to_mlflow(
    run: tracking.Run, policies: Sequence[EvalPolicy], verdict: Verdict, out: Path, logged: set[str]
) -> None:
    """Log the verdict. `logged` names the policies whose scores MLflow has, and gains the others."""
    points = _score_curves(policies, verdict, logged)
    new_policies = [record for name, record in verdict.policies.items() if name not in logged]
    _log_training_data(run, new_policies if logged else verdict.models)  # a planner comes with the first
    for standing in verdict.ranking:
        is_best = standing.verdict == "best"
        if is_best or standing.checkpoint not in logged:
            _tag_model_version(run, verdict, standing, out)
        if is_best and verdict.selected and not verdict.missing_episodes:
            _register_winner(run, verdict, standing, out)
    logged.update(policy.name for policy in policies)
    totals = {"best/success": verdict.ranking[0].rate}
    totals |= {f"faults/{part}": count for part, count in verdict.faults.items()}
    run.log_metrics([*points, (0, totals)])
    for name in (results.SUMMARY, report.REPORT):
        run.log_file(out / name)


def log_errors(verdict: ErrorVerdict, policies: Sequence[EvalPolicy], data: DataRecord, out: Path) -> None:
    """Log an evaluation on recorded data, with a curve of the action error for each run or lone policy."""
    parameters = {"policies": [policy.name for policy in policies], "data": data.location, "out": out}
    origins = {policy.name: str(policy.run or policy.name) for policy in policies}
    labels = short_names(origins.values())
    with tracking.run("eval", parameters) as run:
        records.log_data(run, [data], "evaluation")
        _log_training_data(run, verdict.models)
        for score in sorted(verdict.scores, key=lambda score: score.step or 0):
            curve = f"action_error/{labels[origins[score.checkpoint]]}" if len(labels) > 1 else "action_error"
            run.log_metrics([(score.step or 0, {curve: score.action_error})])
        totals = {f"{name}/action_error": rule.action_error for name, rule in verdict.baselines.items()}
        run.log_metrics([(0, {"best/action_error": verdict.scores[0].action_error, **totals})])
        for name in (results.SUMMARY, report.REPORT):
            run.log_file(out / name)


def publish_trials(verdict: TrialVerdict, out: Path) -> bool:
    """Write the verdict on trials and its report. Tell whether it is new, and if so, log it in MLflow."""
    summary = out / results.SUMMARY
    is_new = not summary.exists() or read_stored(summary, TrialVerdict) != verdict
    report.write_trials(out, verdict)
    write_json(summary, verdict)
    if not is_new:
        return False
    with tracking.run("eval", {"trials": verdict.table, "policies": list(verdict.names), "out": out}) as run:
        _log_training_data(run, verdict.models)
        metrics: dict[str, float | None] = {"best/success": verdict.ranking[0].rate}
        for standing, label in zip(verdict.ranking, _metric_labels(verdict.names.values()), strict=True):
            metrics[f"success/{label}"] = standing.rate
            metrics[f"trials/{label}"] = standing.episodes
            metrics[f"p/{label}"] = standing.p
            if standing.checkpoint in verdict.policies:
                _tag_model_version(run, verdict, standing, out)
        run.log_metrics([(0, metrics)])
        for name in (results.SUMMARY, report.REPORT):
            run.log_file(out / name)
    return True


def _metric_labels(names: Iterable[str]) -> list[str]:
    """Turn users' names into distinct parts of metrics' names, which MLflow takes only short and plain."""
    labels = [re.sub(r"\W", "-", name)[:_LONGEST_LABEL] for name in names]
    return labels if len(set(labels)) == len(labels) else [f"{n}-{one}" for n, one in enumerate(labels, 1)]


def _score_curves(
    policies: Sequence[EvalPolicy], verdict: Verdict, logged: set[str]
) -> list[tuple[int, dict[str, Any]]]:
    """Return the scores that are not logged yet, as points of curves over training steps.

    There is a curve for each task and variation, and for each run or lone policy if there are several.
    """
    origins = {policy.name: str(policy.run or policy.name) for policy in policies}
    labels = short_names(origins.values())
    has_variations = len({score.variation for score in verdict.scores}) > 1
    points = []
    for score in verdict.scores:
        if score.checkpoint in logged:
            continue
        parts = [score.task]
        if len(labels) > 1:
            parts.insert(0, labels[origins[score.checkpoint]])
        if has_variations:
            parts.append(score.variation)
        curve = "/".join(part.replace("/", "-") for part in parts)
        at_end = None if score.successes_at_end is None else score.successes_at_end / score.episodes
        points.append((score.step or 0, {f"success/{curve}": score.rate, f"success_at_end/{curve}": at_end}))
    return points


def _log_training_data(run: tracking.Run, models: Iterable[PolicyRecord]) -> None:
    """Link the MLflow run to the data sets that policies or planners were trained on."""
    data = [record for model in models for training in model.trainings() for record in training.data]
    records.log_data(run, data, "training")


def _tag_model_version(run: tracking.Run, verdict: Verdict, standing: Standing, out: Path) -> None:
    """Link the MLflow run to a checkpoint's model version, and tag that version with its score."""
    overrides = verdict.overrides.get(standing.checkpoint, {})
    # A score under other inference settings, or under a planner, must not replace the checkpoint's own.
    settings = [f"{key.rpartition('.')[2]}_{value}" for key, value in overrides.items()]
    if verdict.planner:
        settings.append(f"planner_{verdict.planner.identity}")
    label = ".".join([verdict.suite_name or "trials", *settings])
    tags = {f"success.{label}": f"{standing.rate:.3f}", f"results.{label}": out}
    headline = f"The best solves {standing.rate:.0%}" if standing.verdict == "best" else ""
    records.register(run, verdict.policies[standing.checkpoint], tags, headline)


def _register_winner(run: tracking.Run, verdict: Verdict, standing: Standing, out: Path) -> None:
    """Register the winner of --select as the best version of a model that has the suite's name."""
    low, high = standing.ci95
    tags = {
        **records.version_tags(verdict.policies[standing.checkpoint]),
        "success": f"{standing.rate:.3f}",
        "ci95": f"{low:.3f} to {high:.3f}",
        **verdict.overrides.get(standing.checkpoint, {}),
        **({"planner": verdict.planner.name} if verdict.planner else {}),
        "results": out,
    }
    run.register(verdict.suite_name, tags, alias=registry.BEST)
    model_name = registry.model_name(verdict.suite_name)
    progress.say(f"In MLflow's registry, {model_name}@{registry.BEST} is the winner.")
