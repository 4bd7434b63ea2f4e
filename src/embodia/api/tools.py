"""This module offers the commands that help around the stages as functions."""

from collections.abc import Sequence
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
    overrides: Overrides = None,
) -> Summary:
    """Estimate a training job. One that does not fit is no error here: see the result's `fits`."""
    from embodia.tools.plan import plan

    hardware = given(tflops=tflops, mfu=mfu, bandwidth=bandwidth, cores=cores)
    require_positive(nodes=nodes, gpus_per_node=gpus_per_node, gpu_memory=gpu_memory, **hardware)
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
