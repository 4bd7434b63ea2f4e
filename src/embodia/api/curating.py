"""This module offers the commands that check and edit data sets as functions."""

import threading
from collections.abc import Iterable, Sequence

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
    text,
)
from embodia.errors import InputError, unknown_name

_OUTCOMES = {"success": True, "failure": False}


@command
def inspect(
    path: Location,
    *,
    card: Location | None = None,
    limit: int | None = None,
    out: Location | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Check recordings or a data set, or tell where a checkpoint or a result came from.

    The result's `kind` says what `path` holds. For the kind "data", the result has the number of `episodes`,
    the `embodiment`, the `findings`, the `rejected` episodes, and the path of the `page`. For the other
    kinds, it has the `policies` and `datasets` behind them, and the links that are `broken`.
    """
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

    `ready` is called with the result, which has the `url`, as soon as the page can be opened. To serve in the
    background, call this function in a thread.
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
    """Make one change to some episodes of a data set.

    Choose them by `episodes`, as in `[2, 5]` or `"2,5-7"`, or by a `finding`. Each `subtask` is FRAME:TEXT.
    `propose_subtasks` names a model, which by default labels all episodes that have no subtasks. `overrides`
    holds that model's settings, as in `{"planner.interval": 2}`.

    The result lists the episodes that were `changed`, and all that are now `dropped`, `trimmed` and
    `held_out`. It counts the `episodes` and `frames` that remain in use.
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
