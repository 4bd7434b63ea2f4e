from typing import Annotated, Any

from typer import Argument, Option

from embodia.cli import evaluate, shared
from embodia.errors import Unfinished


def command(
    pipeline: Annotated[str, Argument(help="A built-in pipeline, such as demo, or a YAML file.")],
    out: Annotated[str | None, Option(help="Where the stages write. By default, runs/PIPELINE.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the job, and say what would run.")] = False,
    assignments: shared.Set = None,
    as_json: shared.Json = False,
) -> None:
    """Run a whole job, from recordings to scores, or what has changed in it."""
    from embodia.eval import report, results
    from embodia.pipeline.running import run
    from embodia.platform.progress import say
    from embodia.platform.storage.files import read_json

    result = run(pipeline, out, dry_run=dry_run, overrides=shared.overrides(assignments))
    ranking = [] if dry_run else result.summary["ranking"]
    stages = result.summary["stages"] if ranking else []
    scored = [result.out / s["out"].rpartition("/")[2] for s in stages if s["name"].startswith("eval")]
    if len(ranking) == 1 and scored:
        for folder in scored:
            evaluate.show_scores(read_json(folder / results.SUMMARY), folder, as_json)
    elif ranking:
        _show_ranking(ranking, as_json)
        for folder in scored:
            say(f"Report: {folder / report.REPORT}")
    if as_json:
        shared.print_json(result.summary)
    if failed := [row for row in ranking if row["failure"]]:
        raise Unfinished(f"{len(failed)} of {len(ranking)} runs failed. {failed[0]['failure']}")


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
