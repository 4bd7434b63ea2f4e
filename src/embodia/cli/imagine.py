"""This module holds the command `embodia imagine`."""

from typing import Annotated

from typer import Argument, Option

from embodia import api
from embodia.cli import completion, shared
from embodia.wording import counted


def command(
    policy: Annotated[
        str, Argument(metavar="POLICY", help=f"{shared.POLICY_HELP} It must predict video, as Cosmos3 does.")
    ],
    data: Annotated[
        str,
        Option(
            metavar="DATASET",
            help="The data set to start from. For inverse_dynamics it may be a folder of plain videos.",
        ),
    ],
    out: Annotated[str, Option(metavar="OUT", help=shared.NEW_DATASET_HELP)],
    mode: Annotated[
        str | None,
        Option(
            metavar="MODE",
            autocompletion=completion.one_of("forward_dynamics", "policy", "inverse_dynamics"),
            help="What to predict: forward_dynamics (video from recorded actions), policy (video and actions "
            "from the first frame) or inverse_dynamics (actions from video). By default, the first of these "
            "that the policy was trained for.",
        ),
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", min=1, help="Generate at most N episodes, and score at most N.")
    ] = None,
    task: shared.MissingTask = None,
    seed: Annotated[
        int,
        Option(
            metavar="N", min=0, help="The random seed for sampling. Change it to generate different episodes."
        ),
    ] = 0,
    workers: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="How many copies of the model run at once. By default, one for each GPU."
        ),
    ] = None,
    embodiment: shared.Embodiment = None,
    card: Annotated[
        str | None,
        shared.card_option(
            "The card that describes the robot, if Embodia did not make the data set or the model: a "
            "built-in one, such as droid, or a YAML file."
        ),
    ] = None,
    assignments: Annotated[shared.Assignments, shared.set_option(shared.INFERENCE_SETTING)] = None,
    as_json: shared.Json = False,
) -> None:
    """Generate episodes with a policy as a world model.

    The episodes form a data set that you can train on. The model is also scored on real episodes that it
    never saw, and a page shows its predictions beside them.
    """
    from embodia.eval.baselines import BASELINES
    from embodia.platform.progress import say

    summary = api.imagine(
        policy,
        data,
        out,
        mode=mode,
        limit=limit,
        task=task,
        seed=seed,
        workers=workers,
        embodiment=embodiment,
        card=card,
        overrides=shared.overrides(assignments),
    )
    shared.say_rejections(summary["rejected"], "--json")
    for note in summary["notes"]:
        say(note)
    for row in summary["scores"]:
        if not row["of"].startswith("action."):  # the action's parts are left to the report
            say(
                f"The {row['of']} error is {row['error']:.3g}, against {row['baseline_error']:.3g} for "
                f"{BASELINES[row['baseline']]}. It is lower in {row['wins']} of "
                f"{counted('episode', row['episodes'])}."
            )
    written = counted("episode", summary["episodes"])
    say(f"Wrote {written} ({summary['mode']}) to {shared.absolute(out)}. See {summary['report']}")
    if as_json:
        shared.print_json(summary)
