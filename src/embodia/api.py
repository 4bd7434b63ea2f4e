"""The commands as functions. Each returns what its command prints with --json, and raises what it reports.

Arguments are named after the flags, and `overrides` holds the keys of --set. A stage is imported when it is
called, so that `import embodia` is instant.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Literal

from embodia.errors import InputError

type Location = str | Path  # s3:// and other addresses must be a str
type Overrides = Mapping[str, Any] | None
type Summary = dict[str, Any]


def _command[**Arguments](function: Callable[Arguments, Summary]) -> Callable[Arguments, Summary]:
    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Summary:
        from embodia.platform import cluster

        with cluster.as_guest():
            return _plain(function(*arguments, **options))

    return call


@_command
def run(
    pipeline: Location, out: Location | None = None, *, dry_run: bool = False, overrides: Overrides = None
) -> Summary:
    """Runs the stages of a pipeline that are not done yet."""
    from embodia.pipeline.running import run

    return run(str(pipeline), out, dry_run=dry_run, overrides=_keys(overrides)).summary


@_command
def record(task: str, out: Location, *, episodes: int = 100, seed: int = 0) -> Summary:
    """Records a scripted expert in a simulator. `task` is SIMULATOR:TASK."""
    from embodia.stages.record.stage import record

    _positive(episodes=episodes)
    return record(task, out, episodes=episodes, seed=seed).summary


@_command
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
    """Turns recordings into a LeRobot v3 data set."""
    from embodia.stages.ingest.stage import ingest

    _positive(fps=fps, limit=limit, workers=workers)
    options: dict[str, Any] = {"task": task, "fps": fps, "limit": limit, "strict": strict, "append": append}
    return ingest(
        source, out, card=_text(card), workers=workers, overrides=_keys(overrides), **options
    ).summary


@_command
def inspect(
    path: Location,
    *,
    card: Location | None = None,
    limit: int | None = None,
    out: Location | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Checks recordings or a data set, or tells where a checkpoint or a result came from."""
    from embodia.tools.inspect.recordings import inspect

    _positive(limit=limit)
    return inspect(path, card=_text(card), limit=limit, out=out, overrides=_keys(overrides))


@_command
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
    overrides: Overrides = None,
) -> Summary:
    """Estimates a training job. One that does not fit is no error here: see the result's `fits`."""
    from embodia.tools.plan import plan

    cluster = _positive(nodes=nodes, gpus_per_node=gpus_per_node, gpu_memory=gpu_memory)
    keys = _keys(overrides, model=model)
    return plan(recipe, _several(data), card=_text(card), gpu=gpu, overrides=keys, **cluster)


@_command
def train(
    recipe: Location,
    data: Location | Sequence[Location],
    out: Location,
    *,
    card: Location | None = None,
    model: Location | None = None,
    steps: int | None = None,
    save_every: int | None = None,
    workers: int | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Fine-tunes a policy on data sets."""
    from embodia.stages.train.stage import train

    if not (datasets := _several(data)):
        raise InputError("`data` is empty. Give at least one data set.")
    ranks = _positive(workers=workers, nodes=nodes, gpus_per_node=gpus_per_node)
    keys = _keys(overrides, model=model, steps=steps, save_every=save_every)
    return train(recipe, datasets, out, card=_text(card), overrides=keys, **ranks).summary


@_command
def evaluate(
    policies: Location | Sequence[Location],
    suite: Location,
    out: Location,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    select: bool = False,
    workers: int | None = None,
    embodiment: str | None = None,
    card: Location | None = None,
    compile: bool | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Scores and ranks policies in a simulator: the command `eval`."""
    from embodia.stages.evaluate.stage import evaluate

    options: dict[str, Any] = _positive(workers=workers) | {"select": select, "embodiment": embodiment}
    options["compile"] = compile
    keys = _keys(overrides, episodes=episodes, seed=seed)
    return evaluate(_several(policies), suite, out, card=_text(card), overrides=keys, **options).summary


@_command
def export(
    policy: Location,
    out: Location,
    *,
    to: Literal["diffusers", "lerobot"] | None = None,
    embodiment: str | None = None,
) -> Summary:
    """Writes a checkpoint as a folder that diffusers or LeRobot loads."""
    from embodia.stages.export import export

    return export(policy, out, to=to, embodiment=embodiment).summary


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON or YAML would hold them: paths become text, and tuples and NumPy's values plain ones."""
    return json.loads(json.dumps(values, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v)))


def _keys(overrides: Overrides, **named: Any) -> dict[str, Any]:
    return _plain({**(overrides or {}), **{key: value for key, value in named.items() if value is not None}})


def _positive(**numbers: float | None) -> dict[str, Any]:
    """Those that are given, checked as the command line checks them."""
    given = {name: number for name, number in numbers.items() if number is not None}
    for name, number in given.items():
        if not number > 0:
            raise InputError(f"`{name}` is {number}. Give a number above 0.")
    return given


def _several(locations: Location | Sequence[Location]) -> list[Location]:
    return [locations] if isinstance(locations, str | Path) else list(locations)


def _text(location: Location | None) -> str | None:
    return None if location is None else str(location)
