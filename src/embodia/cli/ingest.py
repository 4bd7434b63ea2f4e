from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from embodia.cli import shared

_REJECTIONS_SHOWN = 10


def command(
    source: Annotated[str, Argument(help="A folder or file of recordings.")],
    out: Annotated[Path, Argument(help="The data set to make.")],
    card: Annotated[str | None, Option(help="A built-in card or a YAML file.")] = None,
    task: Annotated[str | None, Option(help="The instruction for episodes that have none.")] = None,
    fps: Annotated[float | None, Option(min=0.01, help="The rate of the recordings.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Take only the first N episodes.")] = None,
    strict: Annotated[bool, Option("--strict", help="Stop if an episode cannot be used.")] = False,
    assignments: shared.Set = None,
    as_json: shared.Json = False,
) -> None:
    """Turn recordings into a LeRobot v3 data set."""
    from embodia.pipelines.ingest import ingest
    from embodia.platform.progress import say

    overrides = shared.overrides(assignments)
    result = ingest(
        source, out, card=card, task=task, fps=fps, limit=limit, strict=strict, overrides=overrides
    )
    rejected = result.summary["rejected"]
    for rejection in rejected[:_REJECTIONS_SHOWN]:
        say(f"Set aside {rejection['source']}: {rejection['reason']}")
    if len(rejected) > _REJECTIONS_SHOWN:
        say(f"{len(rejected)} episodes were set aside in all; meta/embodia.json lists them.")
    say(f"{result.summary['episodes']} episodes and {result.summary['frames']} frames are in {result.out}")
    if as_json:
        shared.print_json(result.summary)
