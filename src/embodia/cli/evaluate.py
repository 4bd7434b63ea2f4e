"""This module holds the command `embodia eval`."""

from typing import Annotated

from typer import Argument, Option

from embodia import api
from embodia.cli import scores, shared


def command(
    out: Annotated[str, Option(metavar="DIR", help="The folder for the results and the report.")],
    policies: Annotated[
        list[str] | None,
        Argument(
            metavar="POLICY",
            help="What to score: checkpoints, training runs (for all their checkpoints), model folders, "
            "names on the Hugging Face hub, or ws:// addresses of policy servers.",
        ),
    ] = None,
    suite: Annotated[
        str | None,
        shared.suite_option(
            "The simulated tasks: a built-in suite, such as pushcube or maniskill, or a YAML file."
        ),
    ] = None,
    data: Annotated[
        str | None,
        Option(
            metavar="DATASET",
            help="Score on this data set's held-out episodes, by the error of the predicted actions. "
            "That needs no simulator.",
        ),
    ] = None,
    trials: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Rank the policies in this CSV table of trials, which has the columns policy, scene and "
            "success, and may have task. Give no POLICY.",
        ),
    ] = None,
    episodes: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="How many episodes each policy runs in each task and variation. By default, as the suite "
            "says. With --data, how many held-out episodes are scored, by default at most 100.",
        ),
    ] = None,
    seed: Annotated[
        int | None,
        Option(
            metavar="N",
            min=0,
            help="The first episode's seed. Later ones count up from it. By default, the suite's.",
        ),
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
    planner: Annotated[
        str | None,
        Option(
            metavar="PLANNER",
            help=f"{shared.PLANNER_HELP} With `simulator`, the simulator's true subtasks are followed.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="How many simulators run at once. By default, two for each GPU, or else one for each core.",
        ),
    ] = None,
    policy_workers: Annotated[
        int | None,
        Option(
            metavar="N",
            min=0,
            help="How many processes hold the model and answer the simulators. By default, one for each GPU. "
            "With 0, each simulator holds a copy.",
        ),
    ] = None,
    embodiment: shared.Embodiment = None,
    card: shared.PolicyCard = None,
    compile: shared.Compile = None,
    assignments: Annotated[
        shared.Assignments,
        shared.set_option(
            f"a key of the suite, as in videos=0, {shared.PLANNER_SETTING}, or {shared.INFERENCE_SETTING}"
        ),
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Rank policies in a simulator, on recorded data or by real trials.

    With --suite, all policies run on the same seeds, and are ranked by their success. With --data, they are
    ranked by their action error on episodes that none of them trained on. With --trials, they are ranked by
    outcomes that you noted. The command prints the ranking with 95% intervals, and writes a report.
    """
    summary = api.evaluate(
        policies or [],
        suite,
        out,
        data=data,
        trials=trials,
        episodes=episodes,
        seed=seed,
        select=select,
        watch=watch,
        replay=replay,
        planner=planner,
        workers=workers,
        policy_workers=policy_workers,
        embodiment=embodiment,
        card=card,
        compile=compile,
        overrides=shared.overrides(assignments),
    )
    show = scores.show_scores
    if data:
        show = scores.show_errors
    elif trials:
        show = scores.show_trials
    show(summary, shared.absolute(out), as_json)
    if as_json:
        shared.print_json(summary)
