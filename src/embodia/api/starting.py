"""This module offers the commands that a new user starts with: `doctor`, `init` and `run`."""

from dataclasses import asdict
from pathlib import Path

from embodia.api.arguments import (
    Callback,
    Location,
    Overrides,
    Summary,
    command,
    keys,
)


@command
def doctor(*, model: Location | None = None, report: Callback = None) -> Summary:
    """Check this machine, or a model's weights. `report` is called with each check as soon as it is done.

    The result's `checks` each have a `name`, a `status`, `ok` and a `detail`. A failed check raises no error.
    """
    from embodia.tools.doctor import checks

    done = []
    for check in checks.check_model(str(model)) if model else checks.check_machine():
        done.append(asdict(check) | {"ok": check.ok})
        if report:
            report(done[-1])
    return {"checks": done}


@command
def init(folder: Location = ".") -> Summary:
    """Write a commented pipeline and recipe to start from.

    The result has their paths, as `pipeline` and `recipe`.
    """
    from embodia.tools.init import init

    return {kind: path.absolute() for kind, path in init(Path(folder)).items()}


@command
def run(
    pipeline: Location, out: Location | None = None, *, dry_run: bool = False, overrides: Overrides = None
) -> Summary:
    """Run the stages of a pipeline that are not done yet. `overrides` holds keys of the pipeline.

    The result's `stages` gives each stage's `name`, its folder `out`, and whether it was `reused`. Among
    several of a kind, the name tells which, as in `ingest-droid` or `train-lr=0.001`. Its `ranking` has a row
    for each training run, best first, with the run's best `checkpoint` and that checkpoint's `scores`.
    """
    from embodia.pipeline import running

    return running.run(str(pipeline), out, dry_run=dry_run, overrides=keys(overrides)).summary
