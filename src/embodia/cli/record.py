from typing import Annotated

from typer import Argument, Option

from embodia.cli import shared


def command(
    task: Annotated[str, Argument(metavar="SIMULATOR:TASK", help="For example, maniskill:PushCube-v1.")],
    out: Annotated[str, Argument(help="The folder for the recordings.")],
    episodes: Annotated[int, Option(min=1, help="How many successful episodes to keep.")] = 100,
    seed: Annotated[int, Option(min=0, max=2**31, help="The first episode's seed.")] = 0,
    as_json: shared.Json = False,
) -> None:
    """Record a scripted expert in a simulator."""
    from embodia.pipelines.record import record
    from embodia.platform.progress import say

    result = record(task, out, episodes=episodes, seed=seed)
    say(f"{episodes} episodes are in {result.out}")
    if as_json:
        shared.print_json(result.summary)
