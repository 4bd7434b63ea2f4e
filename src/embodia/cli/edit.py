"""This module holds the command `embodia edit`."""

from typing import Annotated

from typer import Option

from embodia import api
from embodia.cli import completion, shared
from embodia.wording import counted, numbered


def command(
    dataset: shared.Dataset,
    episodes: Annotated[
        str | None, Option(metavar="2,5-7", help="The episodes to change, by their numbers.")
    ] = None,
    finding: Annotated[
        str | None,
        Option(metavar="NAME", help="Change the episodes with this finding, such as idle or aborted."),
    ] = None,
    drop: Annotated[bool, Option("--drop", help="Leave the episodes out wherever the data is used.")] = False,
    restore: Annotated[bool, Option("--restore", help="Bring dropped episodes back.")] = False,
    task: Annotated[str | None, Option(metavar="TEXT", help="Give the episodes this instruction.")] = None,
    outcome: Annotated[
        str | None,
        Option(
            metavar="success|failure",
            autocompletion=completion.one_of("success", "failure"),
            help="Say whether the episodes succeeded.",
        ),
    ] = None,
    trim: Annotated[
        str | None,
        Option(
            metavar="START:END",
            help="Keep only these recorded frames, counted as in a Python slice. A bare colon keeps all.",
        ),
    ] = None,
    trim_idle: Annotated[
        bool, Option("--trim-idle", help="Cut off the frames at both ends in which the robot rests.")
    ] = False,
    hold_out: Annotated[
        bool, Option("--hold-out", help="Keep the episodes from training, to score policies on them.")
    ] = False,
    subtask: Annotated[
        list[str] | None,
        Option(
            metavar="FRAME:TEXT",
            help="A subtask that starts at this recorded frame. Repeat the flag for each. "
            "Together they replace any others.",
        ),
    ] = None,
    clear_subtasks: Annotated[
        bool, Option("--clear-subtasks", help="Remove the episodes' subtasks.")
    ] = False,
    propose_subtasks: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="Let a vision-language model label the episodes that have no subtasks, by default all of "
            "those. MODEL is a planner's run, a model's folder, or the address of a chat server.",
        ),
    ] = None,
    reset: Annotated[bool, Option("--reset", help="Take back every edit of the episodes.")] = False,
    card: shared.DatasetCard = None,
    assignments: Annotated[
        shared.Assignments, shared.set_option("a setting of --propose-subtasks, as in planner.interval=2")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Drop, relabel, trim or hold out episodes of a data set.

    Choose the episodes with --episodes or --finding, and give one change. No recording is altered, every
    episode keeps its number, and each edit can be taken back. `embodia view` makes the same edits in a page.
    """
    from embodia.platform.progress import say

    summary = api.edit(
        dataset,
        episodes=episodes,
        finding=finding,
        drop=drop,
        restore=restore,
        task=task,
        outcome=outcome,
        trim=trim,
        trim_idle=trim_idle,
        hold_out=hold_out,
        reset=reset,
        subtask=subtask or (),
        clear_subtasks=clear_subtasks,
        propose_subtasks=propose_subtasks,
        card=card,
        overrides=shared.overrides(assignments),
    )
    changed = summary["changed"]
    say(f"Changed {numbered('episode', changed)}." if changed else "Nothing changed.")
    for note in summary["notes"]:
        say(note)
    counts = {"dropped": summary["dropped"], "trimmed": summary["trimmed"], "held out": summary["held_out"]}
    edited = ", ".join(f"{len(numbers)} {state}" for state, numbers in counts.items() if numbers)
    sizes = [counted("episode", summary["episodes"]), counted("frame", summary["frames"])]
    remaining = f"{dataset} has {' and '.join(sizes)} in use"
    say(f"{remaining} ({edited})." if edited else f"{remaining}.")
    if as_json:
        shared.print_json(summary)
