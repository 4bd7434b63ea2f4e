"""This module prints an evaluation's ranking, for `embodia eval` and `embodia run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from embodia.cli import tables
from embodia.wording import numbered

if TYPE_CHECKING:
    from rich.table import Table

    from embodia.eval.verdict import Standing, Verdict


def show_scores(summary: dict[str, Any], out: Path, as_json: bool) -> None:
    """Print an evaluation's ranking, the best policy's score in each task, and where the report is."""
    from embodia.eval.report import REPORT
    from embodia.eval.verdict import Verdict, short_names

    verdict = Verdict(**summary)
    names = short_names(standing.checkpoint for standing in verdict.ranking)
    console = tables.result_console(as_json)
    console.print(_ranking_table(verdict, names))
    breakdown = _breakdown_of_best(verdict, names)
    if breakdown is not None:
        console.print(breakdown)
    overrides = verdict.overrides.get(verdict.best, {})
    if overrides:
        assignments = ", ".join(f"{key}={value}" for key, value in overrides.items())
        console.print(f"The best acted with {assignments}.")
    if verdict.options:
        console.print(f"The episodes ran with {', '.join(verdict.options)}.")
    if verdict.planner:
        console.print(verdict.planner.in_words)
        if verdict.planner.has_failed:
            console.print("Repeat the command to run the episodes again in which the planner failed.")
    for sentence in verdict.conversions_in_words:
        console.print(sentence)
    if not verdict.has_best:
        console.print("No policy is the best. `embodia eval --replay` tells whether a convention is wrong.")
    elif verdict.selected:
        console.print("The best's score is from fresh seeds, which had no part in choosing it.")
    for part, count in verdict.faults.items():
        if count:
            console.print(f"Faults of the {part}, which were retried and are in no score: {count}")
    console.print(f"Report: {out / REPORT}", soft_wrap=True)


def _ranking_table(verdict: "Verdict", names: dict[str, str]) -> "Table":
    table = tables.new_table("checkpoint", "solved", "rate (95% interval)", "at the end", "verdict")
    for standing in verdict.ranking:
        rate_at_end = "unknown"
        if standing.successes_at_end is not None:
            rate_at_end = f"{standing.successes_at_end / standing.episodes:.0%}"
        table.add_row(
            _with_age(names[standing.checkpoint], standing.step),
            *_solved_and_rate(standing),
            rate_at_end,
            verdict.in_words(standing),
        )
    return table


def _breakdown_of_best(verdict: "Verdict", names: dict[str, str]) -> "Table | None":
    """Return the best policy's scores by task and variation, or None if it has only one."""
    solved = {
        (score.task, score.variation): f"{score.successes}/{score.episodes}"
        for score in verdict.scores
        if score.checkpoint == verdict.best
    }
    if len(solved) <= 1:
        return None
    tasks = dict.fromkeys(task for task, _ in solved)
    variations = dict.fromkeys(variation for _, variation in solved)
    table = tables.new_table(names[verdict.best], *variations)
    for task in tasks:
        without_simulator = task.partition(":")[2]
        table.add_row(without_simulator, *(solved.get((task, variation), "") for variation in variations))
    return table


def show_errors(summary: dict[str, Any], out: Path, as_json: bool) -> None:
    """Print the ranking on recorded data, the best policy's error in each joint, and where the report is."""
    from embodia.eval.error_verdict import ErrorVerdict
    from embodia.eval.report import REPORT
    from embodia.eval.verdict import short_names

    verdict = ErrorVerdict(**summary)
    names = short_names(score.checkpoint for score in verdict.scores)
    baselines = {name.replace("_", " "): baseline for name, baseline in verdict.baselines.items()}
    ranking = tables.new_table("checkpoint", "action error", "above the best (95% interval)", "verdict")
    for score in verdict.scores:
        difference = "" if score.difference is None else f"{score.difference:.3g}"
        if score.difference_ci95:
            difference += " ({:.3g} to {:.3g})".format(*score.difference_ci95)
        error = "NaN" if score.action_error is None else f"{score.action_error:.4g}"
        ranking.add_row(_with_age(names[score.checkpoint], score.step), error, difference, score.verdict)
    for name, baseline in baselines.items():
        ranking.add_row(name, f"{baseline.action_error:.4g}", "", "baseline")

    joints = tables.new_table("joint", "unit", names[verdict.best], *baselines)
    for column, best_error in enumerate(verdict.scores[0].joint_errors or ()):
        errors = [best_error, *(baseline.joint_errors[column] for baseline in baselines.values())]
        unit = "" if verdict.units[column] == "unknown" else verdict.units[column]
        joints.add_row(verdict.joints[column], unit, *(f"{error:.3g}" for error in errors))

    console = tables.result_console(as_json)
    console.print(ranking)
    console.print(joints)
    console.print(f"Scored on {numbered('episode', verdict.episodes)}.")
    for note in [*verdict.conversions_in_words, *verdict.notes]:
        console.print(note)
    console.print(f"Report: {out / REPORT}", soft_wrap=True)


def show_trials(summary: dict[str, Any], out: Path, as_json: bool) -> None:
    """Print the ranking by trials, what a reader must know about it, and where the report is."""
    from embodia.eval.report import REPORT
    from embodia.eval.trials import TrialVerdict

    verdict = TrialVerdict(**{key: summary[key] for key in TrialVerdict.model_fields})
    table = tables.new_table("policy", "solved", "rate (95% interval)", "against the best", "verdict")
    for standing in verdict.ranking:
        name = verdict.names[standing.checkpoint]
        table.add_row(name, *_solved_and_rate(standing), standing.p_in_words, verdict.in_words(standing))
    console = tables.result_console(as_json)
    console.print(table)
    for note in verdict.notes:
        console.print(note)
    console.print(f"Report: {out / REPORT}", soft_wrap=True)


def _solved_and_rate(standing: "Standing") -> tuple[str, str]:
    low, high = standing.ci95
    return f"{standing.successes}/{standing.episodes}", f"{standing.rate:.0%} ({low:.0%} to {high:.0%})"


def _with_age(name: str, step: int | None) -> str:
    return f"{name} (untrained)" if step == 0 else name
