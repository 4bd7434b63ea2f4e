"""This module holds the command `embodia inspect`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from embodia import api
from embodia.cli import inspect_lineage, shared

_SHOWN = 10  # unusable episodes


def command(
    path: Annotated[
        str,
        Argument(
            help="Recordings, a data set, a training run, a checkpoint, an export, or a folder of results."
        ),
    ],
    card: Annotated[str | None, Option(help=shared.SOURCE_CARD_HELP)] = None,
    limit: Annotated[int | None, Option(min=1, help="Check only this many episodes, from the first.")] = None,
    out: Annotated[
        str | None,
        Option(
            help="The HTML file to write. By default it goes under EMBODIA_HOME, which is ~/.embodia "
            "unless set."
        ),
    ] = None,
    assignments: Annotated[
        shared.Assignments, shared.set_option("a key of the card, as in pictures.colour=bgr")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Check recordings, or trace a result to its sources.

    For recordings or a data set, it checks every episode and writes a page of pictures and plots. For
    anything else, it lists the data, code and models behind it, and whether they are still there.
    """
    from embodia.platform.progress import say

    summary = api.inspect(path, card=card, limit=limit, out=out, overrides=shared.overrides(assignments))
    lines = _lines(summary) if summary["kind"] == "data" else inspect_lineage.lines(summary)
    for line in lines:
        say(line)
    if as_json:
        shared.print_json(summary)


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    from embodia.embodiment import Embodiment

    yield f"{summary['source']} ({summary['format']}): {summary['episodes']} episodes"
    if summary["embodiment"]:
        robot = Embodiment(**summary["embodiment"])
        yield f"  frames   {summary['frames']} at {robot.fps:g} Hz"
        yield f"  robot    {robot.robot}"
        yield f"  cameras  {', '.join(f'{c.name} ({c.view})' for c in robot.cameras) or 'none'}"
        yield f"  state    {', '.join(f'{part.name}: {part}' for part in robot.state) or 'none'}"
        yield f"  action   {', '.join(f'{part.name}: {part}' for part in robot.action)}"
        yield f"  tasks    {len(summary['tasks'])}" + "".join(
            f', such as "{t[:100]}"' for t in [*summary["tasks"]][:1]
        )
    else:
        yield from (f"  {name}: {about}" for name, about in summary["streams"].items())
    if summary["successes"] or summary["failures"]:
        yield f"  success  {summary['successes']} yes, {summary['failures']} no"
    if summary["worst_skew"] is not None:
        yield f"  skew     {summary['worst_skew'] * 1000:.1f} ms at worst"
    if summary["messages"]:
        yield f"{sum(summary['messages'].values())} messages:"
        yield from (f"  {topic}: {count}" for topic, count in summary["messages"].items())
    if lineage := summary["lineage"]:
        yield f"The data set has the fingerprint {lineage['fingerprint']}."
        yield from inspect_lineage.of_dataset(lineage)
    yield from summary["notes"]
    yield from summary["problems"]
    found = defaultdict(list)
    for finding in summary["findings"]:
        found[finding["name"]].append(finding)
    for name, rows in found.items():
        yield f"{name} in {len(rows)} episodes, first in episode {rows[0]['episode']}: {rows[0]['detail']}"
    yield from (f"Unusable: {row['source']}: {row['reason']}" for row in summary["rejected"][:_SHOWN])
    if len(summary["rejected"]) > _SHOWN:
        yield f"{len(summary['rejected'])} episodes are unusable in all; --json lists them."
    yield f"Pictures and plots: {summary['page']}"
