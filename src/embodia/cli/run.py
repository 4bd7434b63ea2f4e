"""This module holds the command `embodia run`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embodia import api
from embodia.cli import evaluate, shared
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
        evaluations = [stage["out"] for stage in summary["stages"] if stage["name"].startswith("eval")]
        _show_results(ranking, list(map(shared.absolute, evaluations)), as_json)
    if as_json:
        shared.print_json(summary)
    failed = [row for row in ranking if row["failure"]]
    if failed:
        raise Unfinished(f"{len(failed)} of {len(ranking)} runs failed. {failed[0]['failure']}")


def _show_results(ranking: list[dict[str, Any]], evaluations: list[Path], as_json: bool) -> None:
    """Show a single run's checkpoints as `eval` does, and a sweep as one row for each run."""
    from embodia.eval import report, results
    from embodia.platform.progress import say
    from embodia.platform.storage.files import read_json

    if len(ranking) == 1 and evaluations:
        for folder in evaluations:
            evaluate.show_scores(read_json(folder / results.SUMMARY), folder, as_json)
        return
    _show_ranking(ranking, as_json)
    for folder in evaluations:
        say(f"Report: {folder / report.REPORT}")


def _show_ranking(ranking: list[dict[str, Any]], as_json: bool) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    def score(one: dict[str, Any] | None) -> str:
        return "{successes}/{episodes} ({:.0%} to {:.0%})".format(*one["ci95"], **one) if one else ""

    suites = list(ranking[0]["scores"])
    titles = ["step", *suites, *["verdict"] * bool(suites), "held-out error"]
    columns = (Column(title, justify="right") for title in titles)
    table = Table(Column("run", overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for row in ranking:
        scores, error = [row["scores"].get(suite) for suite in suites], row["action_error"]
        table.add_row(
            row["name"],
            str(int(row["checkpoint"].rpartition("-")[2])) if row["checkpoint"] else "failed",
            *map(score, scores),
            *(first["verdict"] if first else "" for first in scores[:1]),
            "" if error is None else f"{error:.4g}",
        )
    console = Console(stderr=as_json, markup=False, highlight=False, emoji=False)
    console.print(table)
    if all(row["action_error"] is None for row in ranking):
        console.print("No episode was held out. To get that error, raise the recipe's data.held_out.")
    console.print(f"Checkpoint: {ranking[0]['checkpoint']}", soft_wrap=True)
