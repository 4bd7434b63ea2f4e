"""This module offers the commands that help around the stages as functions."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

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
from embodia.errors import InputError, unknown_name

_OUTCOMES = {"success": True, "failure": False}


@command
def init(folder: Location = ".") -> Summary:
    """Write a commented pipeline and recipe to start from. Returns their paths."""
    from embodia.tools.init import init

    return {kind: path.absolute() for kind, path in init(Path(folder)).items()}


@command
def inspect(
    path: Location,
    *,
    card: Location | None = None,
    limit: int | None = None,
    out: Location | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Check recordings or a data set, or tell where a checkpoint or a result came from."""
    from embodia.tools.inspect.recordings import inspect

    require_positive(limit=limit)
    return inspect(path, card=text(card), limit=limit, out=out, overrides=keys(overrides))


@command
def view(
    dataset: Location,
    *,
    port: int | None = None,
    card: Location | None = None,
    ready: Callback = None,
    stop: threading.Event | None = None,
) -> Summary:
    """Serve a page on which a data set is watched and edited, until Ctrl-C or until `stop` is set.

    `ready` is called with the summary, which has the `url`, as soon as the page can be opened.
    """
    from embodia.tools.view import view

    require_within(0, 65535, port=port)
    return view(dataset, text(card), port, ready, stop or threading.Event())


@command
def edit(
    dataset: Location,
    *,
    episodes: str | int | Sequence[int] | None = None,
    finding: str | None = None,
    drop: bool = False,
    restore: bool = False,
    task: str | None = None,
    outcome: str | None = None,
    trim: str | None = None,
    trim_idle: bool = False,
    hold_out: bool = False,
    reset: bool = False,
    subtask: str | Sequence[str] = (),
    clear_subtasks: bool = False,
    propose_subtasks: Location | None = None,
    card: Location | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Make one change to the `episodes` of a data set, as in [2, 5] or "2,5-7", or those with `finding`.

    Each `subtask` is FRAME:TEXT. `propose_subtasks` names a model, and by default takes all episodes.
    """
    from embodia.datasets.editing import Change, parse_subtasks
    from embodia.tools import edit as tool

    selections = len(given(episodes=episodes, finding=finding))
    if selections > 1 or (not selections and propose_subtasks is None):
        raise InputError("Choose the episodes with either --episodes or --finding.")
    flags = [drop, restore, trim_idle, hold_out, reset, bool(subtask), clear_subtasks]
    if flags.count(True) + len(given(task=task, outcome=outcome, trim=trim, model=propose_subtasks)) != 1:
        raise InputError(
            "Give one change: --drop, --restore, --task, --outcome, --trim, --trim-idle, --hold-out, "
            "--subtask, --clear-subtasks, --propose-subtasks or --reset."
        )
    if isinstance(episodes, Iterable) and not isinstance(episodes, str):
        episodes = ",".join(map(str, episodes))
    numbers = None if episodes is None else str(episodes)
    if propose_subtasks is not None:
        return tool.propose_subtasks(
            dataset, text(card), numbers, finding, str(propose_subtasks), keys(overrides)
        )
    if overrides:
        raise InputError("--set is for the model of --propose-subtasks. Leave it out.")
    if outcome is not None and outcome not in _OUTCOMES:
        raise unknown_name("outcome", outcome, _OUTCOMES)
    change = Change(
        dropped=drop if drop or restore else None,
        task=task,
        success=_OUTCOMES.get(outcome or ""),
        held_out=hold_out or None,
        trim=trim,
        trim_idle=trim_idle,
        clear_subtasks=clear_subtasks or bool(subtask),
        subtasks=parse_subtasks([subtask] if isinstance(subtask, str) else subtask),
        reset=reset,
    )
    return tool.edit(dataset, text(card), numbers, finding, change)


@command
def plan(
    recipe: Location,
    data: Location | Sequence[Location] = (),
    *,
    card: Location | None = None,
    model: Location | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    gpu: str | None = None,
    gpu_memory: float | None = None,
    tflops: float | None = None,
    mfu: float | None = None,
    bandwidth: float | None = None,
    cores: int | None = None,
    rollout_gpus: int | None = None,
    episode_steps: int | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Estimate a training job. One that does not fit is no error here: see the result's `fits`."""
    from embodia.tools.plan import plan

    hardware = given(tflops=tflops, mfu=mfu, bandwidth=bandwidth, cores=cores)
    require_positive(nodes=nodes, gpus_per_node=gpus_per_node, gpu_memory=gpu_memory, **hardware)
    require_positive(rollout_gpus=rollout_gpus, episode_steps=episode_steps)
    require_within(0, 1, mfu=mfu)
    return plan(
        recipe,
        several(data),
        card=text(card),
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        gpu=gpu,
        gpu_memory=gpu_memory,
        hardware=hardware,
        rollout_gpus=rollout_gpus,
        episode_steps=episode_steps,
        overrides=keys(overrides, model=model),
    )


@command
def doctor(*, model: Location | None = None, report: Callback = None) -> Summary:
    """Check this machine, or a model's weights. A failed check is no error here: see each one's `ok`.

    `report` is called with each check as soon as it is done.
    """
    from embodia.tools.doctor import checks

    done = []
    for check in checks.check_model(str(model)) if model else checks.check_machine():
        done.append(asdict(check) | {"ok": check.ok})
        if report:
            report(done[-1])
    return {"checks": done}


@command
def ui(*, port: int | None = None, ready: Callback = None) -> Summary:
    """Serve MLflow's pages on this machine's records until Ctrl-C. `ready` is called with their `url`.

    If the records go to an MLflow server, it returns that server's `url` at once.
    """
    from embodia.platform.redaction import public_address
    from embodia.platform.tracking import mlflow_store, mlflow_ui

    require_within(0, 65535, port=port)
    server = mlflow_store.server()
    if server:
        return {"url": public_address(server)}
    summary: Summary = {}

    def announce(url: str) -> None:
        summary["url"] = url
        if ready:
            ready(summary)

    mlflow_ui.serve(port, announce)
    return summary
