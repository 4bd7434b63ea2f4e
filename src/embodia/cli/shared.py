"""The options and the output that the commands have in common."""

import json
from typing import Annotated, Any

import typer

_REJECTIONS_SHOWN = 10

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Compile = Annotated[
    bool | None,
    typer.Option(
        "--compile/--no-compile", show_default=False, help="Use torch.compile. By default, only on a GPU."
    ),
]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key; may be repeated.")
]


def overrides(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """The keys given with --set, and those that have flags of their own."""
    from embodia.platform.config.settings import parse_overrides

    return parse_overrides(assignments or []) | {
        key: value for key, value in flags.items() if value is not None
    }


def say_rejections(rejected: list[dict[str, str]], listed_in: str) -> None:
    from embodia.platform.progress import say

    for rejection in rejected[:_REJECTIONS_SHOWN]:
        say(f"Set aside {rejection['source']}: {rejection['reason']}")
    if len(rejected) > _REJECTIONS_SHOWN:
        say(f"{len(rejected)} episodes were set aside in all; {listed_in} lists them.")


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, default=str))
