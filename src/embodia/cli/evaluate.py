from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embodia.cli import shared


def command(
    suite: Annotated[str, Option(help="A built-in suite, such as pushcube, or a YAML file.")],
    out: Annotated[str, Option(help="The folder for the results.")],
    policies: Annotated[
        list[str] | None, Argument(metavar="POLICY...", help="Checkpoints, runs, models or ws:// servers.")
    ] = None,
    episodes: Annotated[int | None, Option(min=1, help="Episodes of each task and variation.")] = None,
    seed: Annotated[int | None, Option(min=0, help="The first episode's seed.")] = None,
    select: Annotated[bool, Option("--select", help="Find the best, and score it on fresh seeds.")] = False,
    watch: Annotated[bool, Option("--watch", help="Follow runs that are still training.")] = False,
    replay: Annotated[
        str | None, Option(metavar="DATASET", help="Send its actions through the policy's adapter.")
    ] = None,
    workers: Annotated[
        int | None,
        Option(min=1, help="Simulator workers. By default two for each GPU, or one for each core."),
    ] = None,
    policy_workers: Annotated[
        int | None,
        Option(min=0, help="By default one for each GPU. With 0, simulator workers hold the model."),
    ] = None,
    embodiment: Annotated[str | None, Option(help="Which of a checkpoint's embodiments to use.")] = None,
    card: Annotated[str | None, Option(help="The robot of a model or server that is not ours.")] = None,
    compile: shared.Compile = None,
    assignments: shared.Set = None,
    as_json: shared.Json = False,
) -> None:
    """Score and rank policies in a simulator."""
    from embodia.stages.evaluate.stage import evaluate

    result = evaluate(
        policies or [],
        suite,
        out,
        card=card,
        embodiment=embodiment,
        workers=workers,
        policy_workers=policy_workers,
        select=select,
        watch=watch,
        replay=replay,
        compile=compile,
        overrides=shared.overrides(assignments, episodes=episodes, seed=seed),
    )
    show_scores(result.summary, result.out, as_json)
    if as_json:
        shared.print_json(result.summary)


def show_scores(summary: dict[str, Any], out: Path, as_json: bool) -> None:
    """The tables are the command's result, so they go to stdout unless JSON does."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from embodia.eval.report import REPORT
    from embodia.eval.verdict import Verdict, short_names

    verdict, console = Verdict(**summary), Console(stderr=as_json, markup=False, highlight=False, emoji=False)
    names = short_names(one.checkpoint for one in verdict.ranking)

    def table(first: str, *numbers: str) -> Table:
        columns = (Column(title, justify="right") for title in numbers)
        return Table(Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD)

    ranking = table("checkpoint", "solved", "rate", "95% interval", "at the end", "verdict")
    for one in verdict.ranking:
        ranking.add_row(
            names[one.checkpoint] + " (untrained)" * (one.step == 0),
            f"{one.successes}/{one.episodes}",
            f"{one.rate:.0%}",
            "{:.0%} to {:.0%}".format(*one.ci95),
            "" if one.successes_at_end is None else f"{one.successes_at_end / one.episodes:.0%}",
            one.verdict,
        )
    console.print(ranking)
    cells = {
        (s.task, s.variation): f"{s.successes}/{s.episodes}"
        for s in verdict.scores
        if s.checkpoint == verdict.best
    }
    if len(cells) > 1:
        tasks, variations = (list(dict.fromkeys(side)) for side in zip(*cells, strict=True))
        grid = table(names[verdict.best], *variations)
        for task in tasks:
            grid.add_row(task.partition(":")[2], *(cells.get((task, name), "") for name in variations))
        console.print(grid)
    if verdict.selected:
        console.print("The best's score is from fresh seeds, which had no part in choosing it.")
    for part, count in verdict.faults.items():
        if count:
            console.print(f"Faults of the {part}, which were retried and are in no score: {count}")
    console.print(f"Report: {out / REPORT}", soft_wrap=True)
