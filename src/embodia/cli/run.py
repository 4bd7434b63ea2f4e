"""This module holds the command `embodia run`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embodia import api
from embodia.cli import completion, scores, shared, tables
from embodia.errors import Unfinished


def command(
    pipeline: Annotated[
        str,
        Argument(
            metavar="PIPELINE",
            autocompletion=completion.built_in("pipeline"),
            help="The job: a built-in pipeline, such as demo, or a YAML file like that of `embodia init`.",
        ),
    ],
    out: Annotated[
        str | None,
        Option(
            metavar="DIR",
            help="The folder in which each stage gets a folder of its own. By default, runs/PIPELINE.",
        ),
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

    A pipeline chains record, ingest, train, reinforce, eval and export. When you run it again, only the
    stages whose inputs have changed are repeated.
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
        show = scores.show_scores if ranking[0]["scores"] else scores.show_errors
        for folder in eval_folders:
            show(read_json(folder / results.SUMMARY), folder, as_json)
        for suite, before in ranking[0]["scores_before"].items():
            line = f"Before practice, the trained policy solved {_format_score(before)} in {suite}."
            tables.result_console(as_json).print(line, soft_wrap=True)
    else:
        notes = read_json(eval_folders[0] / results.SUMMARY)["notes"] if ranking[0]["held_out"] else []
        _show_ranking(ranking, notes, as_json)
        for folder in eval_folders:
            say(f"Report: {folder / report.REPORT}")
    tables.result_console(as_json).print(f"Checkpoint: {ranking[0]['checkpoint']}", soft_wrap=True)


def _show_ranking(ranking: list[dict[str, Any]], notes: list[str], as_json: bool) -> None:
    """Print a row for each run, with its best checkpoint's scores. The first score gives the verdict."""
    suites = list(ranking[0]["scores"])
    datasets = list(ranking[0]["held_out"])
    error_titles = [f"error on {name}" for name in datasets] if len(datasets) > 1 else ["held-out error"]
    verdicts = [_verdict(row) for row in ranking]
    is_compared = any(verdicts) and verdicts.count("best") <= 1  # each eval stage has a best of its own
    before_titles = ["before practice"] if ranking[0]["scores_before"] else []
    table = tables.new_table(
        "run", *before_titles, "step", *suites, *error_titles, "verdict" if is_compared else ""
    )
    for row, verdict in zip(ranking, verdicts, strict=True):
        before = [_format_score(row["scores_before"].get(suites[0])) for _ in before_titles]
        table.add_row(row["name"], *before, *_cells(row, suites), verdict if is_compared else "")
    console = tables.result_console(as_json)
    console.print(table)
    if notes and is_compared:
        console.print("\n".join(notes))
    elif not suites:
        console.print(_remark_on_errors(ranking))


def _remark_on_errors(ranking: list[dict[str, Any]]) -> str:
    """Say why the runs of a job without a suite were not compared on the same episodes."""
    from embodia.eval.error_verdict import PROXY

    if ranking[0]["held_out"]:
        return f"Each run was scored on its own data set. {PROXY}"
    if any(row["action_error"] is not None for row in ranking):
        return f"The runs share no held-out episode, so each error is from its own training. {PROXY}"
    return (
        "No episode was held out, so no checkpoint was scored. Raise train.set.data.held_out, or choose "
        "episodes with `embodia edit --hold-out`."
    )


def _verdict(row: dict[str, Any]) -> str:
    own_scores = list((row["scores"] or row["held_out"]).values())
    if not own_scores:
        return ""
    return "solves nothing" if own_scores[0].get("successes") == 0 else own_scores[0]["verdict"]


def _cells(row: dict[str, Any], suites: list[str]) -> list[str]:
    step = str(int(row["checkpoint"].rpartition("-")[2])) if row["checkpoint"] else "failed"
    errors = [score["action_error"] for score in row["held_out"].values()] or [row["action_error"]]
    return [
        step,
        *(_format_score(row["scores"].get(suite)) for suite in suites),
        *("" if error is None else f"{error:.4g}" for error in errors),
    ]


def _format_score(score: dict[str, Any] | None) -> str:
    if not score:
        return ""
    low, high = score["ci95"]
    return f"{score['successes']}/{score['episodes']} ({low:.0%} to {high:.0%})"
