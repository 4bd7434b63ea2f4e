"""This module holds the command `embodia eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from embodia import api
from embodia.cli import shared, tables

if TYPE_CHECKING:
    from rich.table import Table

    from embodia.eval.verdict import Verdict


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
            "names on the Hugging Face hub, or ws:// addresses of policy servers.",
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
    if verdict.selected:
        console.print("The best's score is from fresh seeds, which had no part in choosing it.")
    for part, count in verdict.faults.items():
        if count:
            console.print(f"Faults of the {part}, which were retried and are in no score: {count}")
    console.print(f"Report: {out / REPORT}", soft_wrap=True)


def _ranking_table(verdict: "Verdict", names: dict[str, str]) -> "Table":
    table = tables.new_table("checkpoint", "solved", "rate", "95% interval", "at the end", "verdict")
    for standing in verdict.ranking:
        name = names[standing.checkpoint]
        if standing.step == 0:
            name += " (untrained)"
        low, high = standing.ci95
        rate_at_end = ""
        if standing.successes_at_end is not None:
            rate_at_end = f"{standing.successes_at_end / standing.episodes:.0%}"
        table.add_row(
            name,
            f"{standing.successes}/{standing.episodes}",
            f"{standing.rate:.0%}",
            f"{low:.0%} to {high:.0%}",
            rate_at_end,
            standing.verdict,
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
