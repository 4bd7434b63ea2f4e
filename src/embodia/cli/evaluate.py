"""This module holds the command `embodia eval`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embodia import api
from embodia.cli import shared


def command(
    suite: Annotated[
        str, Option(help="The tasks to run: a built-in suite, such as pushcube or maniskill, or a YAML file.")
    ],
    out: Annotated[str, Option(help="The folder for the results and the report.")],
    policies: Annotated[
        list[str] | None,
        Argument(
            metavar="POLICY...",
            help="What to score: checkpoints, training runs (for all their checkpoints), model folders, "
            "names on "
            "the Hugging Face hub, or ws:// addresses of policy servers.",
        ),
    ] = None,
    episodes: Annotated[
        int | None,
        Option(
            min=1,
            help="How many episodes each policy runs in each task and variation. The suite has a default.",
        ),
    ] = None,
    seed: Annotated[
        int | None, Option(min=0, help="The first episode's seed. Later episodes count up from it.")
    ] = None,
    select: Annotated[
        bool,
        Option("--select", help="Drop weak checkpoints early, and then score the winner again on new seeds."),
    ] = False,
    watch: Annotated[
        bool, Option("--watch", help="Score each checkpoint of a run as it appears, until training ends.")
    ] = False,
    replay: Annotated[
        str | None,
        Option(
            metavar="DATASET",
            help="Send this data set's recorded actions through the policy's preprocessing, in place of its "
            "predictions. If they fail, a unit or convention is wrong.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        Option(
            min=1,
            help="How many simulators run at once. By default two for each GPU, or else one for each core.",
        ),
    ] = None,
    policy_workers: Annotated[
        int | None,
        Option(
            min=0,
            help="How many processes hold the model and answer the simulators. By default one for each GPU. "
            "With 0, each simulator holds a copy.",
        ),
    ] = None,
    embodiment: shared.Embodiment = None,
    card: Annotated[str | None, Option(help=shared.POLICY_CARD_HELP)] = None,
    compile: shared.Compile = None,
    assignments: Annotated[
        shared.Assignments,
        shared.set_option(f"a key of the suite, as in videos=0, or {shared.INFERENCE_SETTING}"),
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Score and rank policies in a simulator.

    All policies run on the same seeds. The command prints their success rates with 95% intervals, and writes
    a report with curves and videos.
    """
    summary = api.evaluate(
        policies or [],
        suite,
        out,
        episodes=episodes,
        seed=seed,
        select=select,
        watch=watch,
        replay=replay,
        workers=workers,
        policy_workers=policy_workers,
        embodiment=embodiment,
        card=card,
        compile=compile,
        overrides=shared.overrides(assignments),
    )
    show_scores(summary, shared.absolute(out), as_json)
    if as_json:
        shared.print_json(summary)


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
    changed = verdict.overrides.get(verdict.best, {})
    if changed:
        console.print(f"The best acted with {', '.join(f'{key}={value}' for key, value in changed.items())}.")
    if verdict.selected:
        console.print("The best's score is from fresh seeds, which had no part in choosing it.")
    for part, count in verdict.faults.items():
        if count:
            console.print(f"Faults of the {part}, which were retried and are in no score: {count}")
    console.print(f"Report: {out / REPORT}", soft_wrap=True)
