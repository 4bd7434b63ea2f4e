"""This module holds the command `embodia reinforce`."""

from typing import Annotated

from typer import Argument, Option

from embodia import api
from embodia.cli import completion, shared
from embodia.wording import counted


def command(
    recipe: Annotated[
        str,
        Argument(
            metavar="RECIPE",
            autocompletion=completion.built_in("recipe"),
            help="How to train: a built-in recipe, such as tiny-ppo, or a YAML file.",
        ),
    ],
    model: Annotated[str, Option(metavar="POLICY", help=f"The policy to improve. {shared.POLICY_HELP}")],
    suite: Annotated[
        str,
        shared.suite_option(
            "The tasks and variations to practise: a built-in suite, such as pushcube-bias, or a YAML "
            "file. Its own seeds are kept for evaluation."
        ),
    ],
    out: shared.RunFolder,
    steps: shared.Steps = None,
    save_every: shared.SaveEvery = None,
    workers: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="How many processes learn together. By default, one for each GPU that plays no episodes, "
            "or one on a CPU.",
        ),
    ] = None,
    nodes: shared.Nodes = None,
    gpus_per_node: shared.GpusPerNode = None,
    rollout_workers: Annotated[
        int | None,
        Option(
            metavar="N",
            min=0,
            help="How many processes run simulators. By default, two for each GPU that plays episodes, or "
            "one for each core. With 0, the learner plays them itself.",
        ),
    ] = None,
    rollout_gpus: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="How many GPUs play episodes. By default, half. A single GPU also learns.",
        ),
    ] = None,
    embodiment: shared.Embodiment = None,
    card: shared.PolicyCard = None,
    assignments: Annotated[
        shared.Assignments,
        shared.set_option(
            "a key of the recipe, as in optimizer.lr=1e-5, or of the suite, as in suite.episodes=20"
        ),
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Improve a policy by reinforcement learning in a simulator.

    It runs on this machine, or on the Ray cluster at RAY_ADDRESS. Repeat the command to resume from the last
    checkpoint, or raise --steps to go further.
    """
    from embodia.platform.progress import say

    summary = api.reinforce(
        recipe,
        model,
        suite,
        out,
        steps=steps,
        save_every=save_every,
        workers=workers,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        rollout_workers=rollout_workers,
        rollout_gpus=rollout_gpus,
        embodiment=embodiment,
        card=card,
        overrides=shared.overrides(assignments),
    )
    before = summary["success_before"]
    after = summary["success_after"]
    if before is not None and after is not None:
        practice = counted("episode", summary["episodes"])
        say(f"Success without noise went from {before:.0%} to {after:.0%}, after {practice} of practice.")
    say(f"The checkpoint of step {summary['step']} is {summary['checkpoints'][-1]}")
    if as_json:
        shared.print_json(summary)
