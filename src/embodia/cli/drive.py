"""This module holds the command `embodia drive`."""

import shlex
from typing import Annotated

from typer import Argument, Option

from embodia import api
from embodia.cli import scores, shared
from embodia.wording import counted


def command(
    policies: Annotated[
        list[str],
        Argument(
            metavar="POLICY",
            help=f"{shared.POLICY_HELP} Or the ws:// address of a server. Several policies take turns.",
        ),
    ],
    robot: Annotated[
        str,
        Option(
            metavar="ROBOT",
            help="A type of LeRobot robot, such as so101_follower, a YAML file with its keys, or "
            "SIMULATOR:TASK to rehearse, such as maniskill:PushCube-v1.",
        ),
    ],
    out: Annotated[str, Option(metavar="DIR", help="The folder for the data set that records the drive.")],
    task: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="The instruction. By default, it is the simulator's, or the only one in the training data.",
        ),
    ] = None,
    episodes: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="How many episodes the folder should hold. By default, a robot is driven until you stop. "
            "A simulator, or a robot without a terminal, gets one episode for each policy.",
        ),
    ] = None,
    trials: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Compare the policies on N scenes, without telling you which is driving, and rank them.",
        ),
    ] = None,
    teleop: Annotated[
        str | None,
        Option(
            metavar="TYPE", help="The type of a LeRobot teleoperator to take over with, such as so101_leader."
        ),
    ] = None,
    planner: shared.Planner = None,
    embodiment: shared.Embodiment = None,
    card: shared.PolicyCard = None,
    compile: shared.Compile = None,
    assignments: Annotated[
        shared.Assignments,
        shared.set_option(
            f"a key of the robot's file, as in robot.port=/dev/ttyACM0, seconds=30 or planner.interval=2, or "
            f"{shared.INFERENCE_SETTING}"
        ),
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Drive a robot with a policy in real time, and record it.

    The next actions are computed while the robot moves. They are kept within the range of the training data,
    and the robot holds still if they are late. In a terminal, Space pauses, s and f end an episode as a
    success or a failure, and q, Esc or Ctrl-C stops. Keep the robot's own emergency stop within reach.
    """
    from embodia.platform.progress import say

    summary = api.drive(
        policies,
        robot,
        out,
        task=task,
        episodes=episodes,
        trials=trials,
        teleop=teleop,
        planner=planner,
        embodiment=embodiment,
        card=card,
        compile=compile,
        overrides=shared.overrides(assignments),
    )
    if "ranking" in summary:
        scores.show_trials(summary, shared.absolute(out), as_json)
    if as_json:
        shared.print_json(summary)
    elif summary["episodes"]:
        say(
            f"{summary['out']} holds {counted('episode', summary['episodes'])}, of which "
            f"{summary['successes']} succeeded. To watch them: embodia view {shlex.quote(summary['out'])}"
        )
