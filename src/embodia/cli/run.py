"""This module holds the command `embodia run`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embodia import api
from embodia.cli import scores, shared, tables
from embodia.errors import Unfinished


def command(
    pipeline: Annotated[
        str,
        Argument(
            help="The job: a built-in pipeline, such as demo, or a YAML file like that of `embodia init`."
        ),
    ],
    out: Annotated[
        str | None,
        Option(help="The folder in which each stage gets a folder of its own. By default, runs/PIPELINE."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the job and say which stages would run, without running any.")
    ] = False,
    assignments: Annotated[
        shared.Assignments, shared.set_option("a key of the pipeline, as in train.set.steps=500")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Run a whole job, from recordings to a scored policy.

    A pipeline chains record, ingest, train, eval and export. When you run it again, only the stages whose
    inputs have changed are repeated.
    """
    summary = api.run(pipeline, out, dry_run=dry_run, overrides=shared.overrides(assignments))
    ranking = [] if dry_run else summary["ranking"]
    if ranking:
        eval_stages = [stage for stage in summary["stages"] if stage["name"].startswith("eval")]
        _show_results(ranking, [shared.absolute(stage["out"]) for stage in eval_stages], as_json)
    if as_json:
        shared.print_json(summary)
    failed = [row for row in ranking if row["failure"]]
    if failed:
        raise Unfinished(f"{len(failed)} of {len(ranking)} runs failed. {failed[0]['failure']}")


def _show_results(ranking: list[dict[str, Any]], eval_folders: list[Path], as_json: bool) -> None:
    """Show a single run's checkpoints as `eval` does, and a sweep as one row for each run."""
    from embodia.eval import report, results
    from embodia.platform.progress import say
    from embodia.platform.storage.files import read_json

    if len(ranking) == 1 and eval_folders:
        for folder in eval_folders:
            scores.show_scores(read_json(folder / results.SUMMARY), folder, as_json)
        return
    _show_ranking(ranking, as_json)
    for folder in eval_folders:
        say(f"Report: {folder / report.REPORT}")


def _show_ranking(ranking: list[dict[str, Any]], as_json: bool) -> None:
    """Print a row for each run, with its best checkpoint's scores. The verdict is that of the first suite."""
    suites = list(ranking[0]["scores"])
    titles = ["step", *suites]
    if suites:
        titles.append("verdict")
    table = tables.new_table("run", *titles, "held-out error")
    for row in ranking:
        table.add_row(*_cells(row, suites))
    console = tables.result_console(as_json)
    console.print(table)
    if all(row["action_error"] is None for row in ranking):
        console.print(
            "There is no held-out error. Training measures it if the recipe's data.held_out is above 0, "
            "and only under the inference settings that it had then."
        )
    console.print(f"Checkpoint: {ranking[0]['checkpoint']}", soft_wrap=True)


def _cells(row: dict[str, Any], suites: list[str]) -> list[str]:
    step = str(int(row["checkpoint"].rpartition("-")[2])) if row["checkpoint"] else "failed"
    scores = [row["scores"].get(suite) for suite in suites]
    cells = [row["name"], step, *map(_format_score, scores)]
    if scores:
        cells.append(scores[0]["verdict"] if scores[0] else "")
    error = row["action_error"]
    cells.append("" if error is None else f"{error:.4g}")
    return cells


def _format_score(score: dict[str, Any] | None) -> str:
    if not score:
        return ""
    low, high = score["ci95"]
    return f"{score['successes']}/{score['episodes']} ({low:.0%} to {high:.0%})"
