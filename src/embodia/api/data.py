"""This module offers the commands that make data sets as functions."""

from typing import TYPE_CHECKING

from embodia.api.arguments import (
    Location,
    Overrides,
    Summary,
    command,
    keys,
    require_positive,
    require_seed,
    text,
)
from embodia.errors import InputError

if TYPE_CHECKING:
    from embodia.stages.protocol import Stage

_EPISODES_TO_RECORD = 100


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
    """Convert recordings into a LeRobot v3 data set. `overrides` holds keys of the card.

    The result counts the `episodes` and `frames` that are in use, and the episodes with each of the
    `findings`. `rejected` gives the `source` and `reason` of each episode that was set aside. `worst_skew` is
    the most seconds between a frame and a stream's nearest sample, and `notes` holds the warnings.
    """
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
    """Record demonstrations of `task`, which is SIMULATOR:TASK. By default, its expert makes 100.

    With `keyboard`, a person drives the arm. With `source`, those demonstrations are replayed. `overrides`
    holds the simulator's options, as in `{"simulator.steps": 100}`.

    The result has the number of `episodes` that were kept, and without `keyboard` the number that were
    `tried`.
    """
    from embodia.stages.record import RecordExpert, RecordKeyboard, RecordReplays, simulator_options

    require_positive(episodes=episodes)
    require_seed(seed)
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
def augment(
    dataset: Location,
    out: Location,
    *,
    mode: str,
    model: Location | None = None,
    copies: int = 1,
    limit: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    card: Location | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Write copies of a data set's episodes in which only the pictures differ.

    `overrides` holds keys of the mode, as in `{"pictures": "my-backgrounds"}`.

    The result counts the `episodes` and `frames` that were written, lists the `rejected` episodes, and has
    the path of the `report`.
    """
    from embodia.stages.augment import Augment

    require_positive(copies=copies, limit=limit, workers=workers)
    if seed:
        require_positive(seed=seed)
    stage = Augment(
        dataset,
        mode,
        model=text(model),
        copies=copies,
        limit=limit,
        seed=seed,
        workers=workers,
        card=text(card),
        overrides=keys(overrides),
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
    """Generate episodes with a policy as a world model, and score it on held-out episodes.

    `overrides` holds inference settings, as in `{"policy.sampling_steps": 4}`.

    The result has the `mode`, the numbers of `episodes` and `frames`, the `rejected` episodes, the model's
    `scores`, and the path of the `report`.
    """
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
