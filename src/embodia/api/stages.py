"""This module offers whole pipelines, and each stage that does not train, as a function."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from embodia.stages.protocol import Stage

_EPISODES_TO_RECORD = 100
_LARGEST_SEED = 2**31


@command
def run(
    pipeline: Location, out: Location | None = None, *, dry_run: bool = False, overrides: Overrides = None
) -> Summary:
    """Run the stages of a pipeline that are not done yet. Returns the `stages` and the `ranking`."""
    from embodia.pipeline import running

    return running.run(str(pipeline), out, dry_run=dry_run, overrides=keys(overrides)).summary


@command
def record(
    task: str,
    out: Location,
    *,
    episodes: int | None = None,
    seed: int = 0,
    keyboard: bool = False,
    source: Location | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Record demonstrations of `task`, which is SIMULATOR:TASK. By default its expert makes 100.

    With `keyboard`, a person drives the arm. With `source`, or --from, those demonstrations are replayed.
    `overrides` holds the simulator's options, as in {"simulator.steps": 100}.
    """
    from embodia.stages.record import RecordExpert, RecordKeyboard, RecordReplays, simulator_options

    require_positive(episodes=episodes)
    require_within(0, _LARGEST_SEED, seed=seed)
    if keyboard and source is not None:
        raise InputError("Give either --keyboard or --from, and not both.")
    options = simulator_options(keys(overrides))
    stage: Stage
    if source is not None:
        stage = RecordReplays(task, source, episodes, seed, options)
    elif keyboard:
        stage = RecordKeyboard(task, episodes or _EPISODES_TO_RECORD, seed, options)
    else:
        stage = RecordExpert(task, episodes or _EPISODES_TO_RECORD, seed, options)
    return stage.run(out).summary


@command
def ingest(
    source: Location,
    out: Location,
    *,
    card: Location | None = None,
    task: str | None = None,
    fps: float | None = None,
    limit: int | None = None,
    strict: bool = False,
    append: bool = False,
    workers: int | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Convert recordings into a LeRobot v3 data set. `overrides` holds keys of the card."""
    from embodia.stages.ingest import Ingest

    require_positive(fps=fps, limit=limit, workers=workers)
    stage = Ingest(
        source,
        card=text(card),
        task=task,
        fps=fps,
        limit=limit,
        strict=strict,
        append=append,
        workers=workers,
        overrides=keys(overrides),
    )
    return stage.run(out).summary


@command
def evaluate(
    policies: Location | Sequence[Location] = (),
    suite: Location | None = None,
    out: Location | None = None,
    *,
    data: Location | None = None,
    trials: Location | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    select: bool = False,
    watch: bool = False,
    replay: Location | None = None,
    planner: Location | None = None,
    workers: int | None = None,
    policy_workers: int | None = None,
    embodiment: str | None = None,
    card: Location | None = None,
    compile: bool | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Rank policies in the simulators of a `suite`, or on the held-out episodes of `data`, into `out`.

    With `trials`, a CSV table of outcomes, the policies that it names are ranked and none is run.
    A `planner` names each policy's subtasks. With "simulator", the true ones are followed.
    `overrides` holds keys of the suite, and inference settings such as `policy.sampling_steps`.
    """
    from embodia.stages.evaluate import Evaluate, EvaluateOnData, EvaluateTrials

    require_positive(workers=workers)
    if out is None:
        raise InputError("Give `out`, the folder for the results and the report.")
    if planner is not None and (trials is not None or data is not None):
        raise InputError("--planner needs a --suite, in whose episodes it names the subtasks.")
    if trials is not None:
        others = (suite, data, episodes, seed, replay, workers, policy_workers, embodiment, card, compile)
        if policies or select or watch or overrides or any(other is not None for other in others):
            raise InputError(
                "--trials takes its policies and outcomes from the table. Give only --out with it."
            )
        return EvaluateTrials(trials).run(out).summary
    if data is not None:
        if suite is not None or select or watch or replay or policy_workers is not None:
            raise InputError("--data goes without --suite, --select, --watch, --replay and --policy-workers.")
        require_positive(episodes=episodes)
        require_within(0, _LARGEST_SEED, seed=seed)
        on_data = EvaluateOnData(
            several(policies),
            data,
            card=text(card),
            embodiment=embodiment,
            episodes=episodes,
            seed=seed or 0,
            workers=workers,
            compile=compile,
            overrides=keys(overrides),
        )
        return on_data.run(out).summary
    if suite is None:
        raise InputError(
            "Give a --suite to score in a simulator, or --data to score on recorded episodes, or a table "
            "of --trials."
        )
    if policy_workers:  # 0 keeps the model in the simulator workers
        require_positive(policy_workers=policy_workers)
    stage = Evaluate(
        several(policies),
        suite,
        card=text(card),
        embodiment=embodiment,
        workers=workers,
        policy_workers=policy_workers,
        select=select,
        watch=watch,
        replay=replay,
        planner=planner,
        compile=compile,
        overrides=keys(overrides, episodes=episodes, seed=seed),
    )
    return stage.run(out).summary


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

    `policy` names either. `out` is a folder, or a repository on the hub as hf://[datasets/]OWNER/NAME.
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

    `ready` is called with the summary, which has the `address`, as soon as clients can connect.
    A `planner` turns each client's prompt into subtasks. If `policy` is itself a planner, it answers OpenAI's
    chat protocol.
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

    `overrides` holds settings such as `robot.port`, and inference settings. Setting `stop` acts as the key q.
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
def imagine(
    policy: Location,
    data: Location,
    out: Location,
    *,
    mode: str | None = None,
    limit: int | None = None,
    task: str | None = None,
    seed: int = 0,
    workers: int | None = None,
    embodiment: str | None = None,
    card: Location | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Generate episodes with a policy as a world model, and score it on held-out episodes."""
    from embodia.stages.imagine import Imagine

    require_positive(limit=limit, workers=workers)
    if seed:
        require_positive(seed=seed)
    stage = Imagine(
        policy,
        data,
        mode=mode,
        limit=limit,
        task=task,
        seed=seed,
        workers=workers,
        embodiment=embodiment,
        card=text(card),
        overrides=keys(overrides),
    )
    return stage.run(out).summary
