"""This module offers the commands that put a policy to use as functions."""

import threading
from collections.abc import Sequence

from embodia.api.arguments import (
    Callback,
    Location,
    Overrides,
    Summary,
    command,
    given,
    keys,
    require_positive,
    require_within,
    several,
    text,
)
from embodia.errors import InputError


@command
def drive(
    policies: Location | Sequence[Location],
    robot: Location,
    out: Location,
    *,
    task: str | None = None,
    episodes: int | None = None,
    trials: int | None = None,
    teleop: str | None = None,
    planner: Location | None = None,
    embodiment: str | None = None,
    card: Location | None = None,
    compile: bool | None = None,
    overrides: Overrides = None,
    stop: threading.Event | None = None,
) -> Summary:
    """Drive a robot or a simulator in real time, and record it as the data set `out`.

    `overrides` holds keys such as `robot.port`, and inference settings. Setting `stop` acts as the key q.

    The result counts the `episodes`, `frames` and `successes` in `out`. After `trials`, it also has the
    fields of `evaluate`'s.
    """
    from embodia.stages.drive import Drive

    require_positive(episodes=episodes, trials=trials)
    stage = Drive(
        several(policies),
        str(robot),
        task=task,
        episodes=episodes,
        trials=trials,
        teleop=teleop,
        planner=planner,
        embodiment=embodiment,
        card=text(card),
        compile=compile,
        overrides=keys(overrides),
        stop=stop or threading.Event(),
    )
    return stage.run(out).summary


@command
def serve(
    policy: Location,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    embodiment: str | None = None,
    card: Location | None = None,
    compile: bool | None = None,
    overrides: Overrides = None,
    ready: Callback = None,
    stop: threading.Event | None = None,
    task: str | None = None,
    client: str | None = None,
    limit: bool = False,
    tls_cert: Location | None = None,
    tls_key: Location | None = None,
    planner: Location | None = None,
) -> Summary:
    """Answer robots over openpi's websocket protocol, until Ctrl-C or until `stop` is set.

    `ready` is called with the result, which has the `address`, as soon as clients can connect. To serve in
    the background, call this function in a thread. A `planner` turns each client's prompt into subtasks. If
    `policy` is itself a planner, it answers OpenAI's chat protocol.
    """
    from embodia.checkpoints.planners import is_planner
    from embodia.stages.serve import Serve, ServePlanner

    require_within(0, 65535, port=port)
    stop = stop or threading.Event()
    if is_planner(str(policy), ask_hub=True):
        for_policies = given(embodiment=embodiment, card=card, task=task, client=client, planner=planner)
        for flag in for_policies | given(compile=compile or None, limit=limit or None):
            raise InputError(f"{policy} is a planner, and --{flag} is for a policy. Leave it out.")
        return ServePlanner(policy, host, port, keys(overrides), ready, stop, tls_cert, tls_key).run().summary
    stage = Serve(
        policy,
        host=host,
        port=port,
        card=text(card),
        embodiment=embodiment,
        compile=compile,
        overrides=keys(overrides),
        ready=ready,
        stop=stop,
        planner=planner,
        task=task,
        client=client,
        limit=limit,
        tls_cert=tls_cert,
        tls_key=tls_key,
    )
    return stage.run().summary


@command
def export(
    policy: Location,
    out: Location,
    *,
    to: str | None = None,
    embodiment: str | None = None,
    card: Location | None = None,
    public: bool = False,
    overrides: Overrides = None,
) -> Summary:
    """Write a checkpoint for the library `to`, or a data set as a plain LeRobot one with its edits applied.

    `policy` names either. `out` is a folder, or a repository on the hub as `hf://OWNER/NAME` or
    `hf://datasets/OWNER/NAME`. `overrides` holds inference settings.

    For a policy, the result has the `checkpoint` and the library `to`. For a data set, it counts the
    `episodes` and `frames`.
    """
    from embodia.stages.export import Export, ExportDataset, export_to_hub, is_dataset, is_hub_address

    stage: Export | ExportDataset
    if is_dataset(policy):
        if to not in (None, "lerobot") or embodiment or overrides:
            raise InputError(f"{policy} is a data set. --to, --embodiment and --set are for policies.")
        stage = ExportDataset(policy, text(card))
    elif card:
        raise InputError(f"--card describes a data set, and {policy} is none. Leave it out.")
    else:
        stage = Export(policy, to, embodiment, keys(overrides))
    if is_hub_address(out):
        return export_to_hub(stage, out, public)
    if public:
        raise InputError("--public is for an export to the hub, as in hf://OWNER/NAME. Leave it out.")
    return stage.run(out).summary
