from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from embodia.cli import shared


def command(
    model: Annotated[
        str | None, Option(help="Compare our forward pass with diffusers' on this model.")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Check this machine, or a model's weights."""
    from embodia.pipelines import doctor
    from embodia.platform.progress import say

    checks = []
    for check in doctor.check_model(model) if model else doctor.check_machine():
        say(f"{'ok' if check.ok else 'FAILED':<7}{check.name:<10}{check.detail}")
        checks.append(check)
    if as_json:
        shared.print_json({"checks": [asdict(check) for check in checks]})
    raise Exit(0 if all(check.ok for check in checks) else 1)
