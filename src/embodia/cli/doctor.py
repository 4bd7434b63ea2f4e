from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from embodia.cli import shared


def command(
    model: Annotated[
        str | None, Option(help="Check this model against diffusers, and the kernels that train it.")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Check this machine and the services that it is set to use, or a model's weights."""
    from embodia.platform.progress import say
    from embodia.tools.doctor import checks as doctor

    checks = []
    for check in doctor.check_model(model) if model else doctor.check_machine():
        say(f"{check.status if check.ok else 'FAILED':<8}{check.name:<14}{check.detail}")
        checks.append(check)
    if as_json:
        shared.print_json({"checks": [asdict(check) | {"ok": check.ok} for check in checks]})
    raise Exit(0 if all(check.ok for check in checks) else 1)
