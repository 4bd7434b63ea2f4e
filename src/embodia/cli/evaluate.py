from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embodia.cli import shared


def command(
    policies: Annotated[list[str], Argument(metavar="POLICY...", help="Checkpoints, or whole runs.")],
    suite: Annotated[str, Option(help="A built-in suite, such as pushcube, or a YAML file.")],
    out: Annotated[Path, Option(help="The folder for the results.")],
    episodes: Annotated[int | None, Option(min=1, help="Episodes of each task, for each checkpoint.")] = None,
    seed: Annotated[int | None, Option(min=0, help="The first episode's seed.")] = None,
    workers: Annotated[int | None, Option(min=1, help="By default, one for each GPU, or each core.")] = None,
    embodiment: Annotated[str | None, Option(help="Which of a checkpoint's embodiments to use.")] = None,
    assignments: shared.Set = None,
    as_json: shared.Json = False,
) -> None:
    """Score checkpoints in a simulator."""
    from embodia.pipelines.evaluate import evaluate

    overrides = shared.overrides(assignments, episodes=episodes, seed=seed)
    result = evaluate(policies, suite, out, embodiment=embodiment, workers=workers, overrides=overrides)
    show_scores(result.summary, result.out, as_json)
    if as_json:
        shared.print_json(result.summary)


def show_scores(summary: dict[str, Any], out: Path, as_json: bool) -> None:
    """The table is the command's result, so it goes to stdout unless JSON does."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from embodia.eval.report import REPORT
    from embodia.eval.results import short_names

    names = short_names(score["checkpoint"] for score in summary["scores"])
    numbers = (Column(title, justify="right") for title in ("solved", "rate", "95% interval"))
    table = Table(Column("checkpoint", overflow="fold"), "task", *numbers, "", box=box.SIMPLE_HEAD)
    for score in summary["scores"]:
        table.add_row(
            names[score["checkpoint"]],
            score["task"].partition(":")[2],
            f"{score['successes']}/{score['episodes']}",
            f"{score['successes'] / score['episodes']:.0%}",
            "{:.0%} to {:.0%}".format(*score["ci95"]),
            "best" if score["checkpoint"] == summary["best"] else "untrained" if score["step"] == 0 else "",
        )
    console = Console(stderr=as_json, markup=False, highlight=False, emoji=False)
    console.print(table)
    console.print(f"Report: {out / REPORT}", soft_wrap=True)
