"""This module holds the command `embodia inspect`."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embodia import api
from embodia.cli import inspect_lineage, shared
from embodia.errors import InputError
from embodia.wording import counted

_REJECTIONS_SHOWN = 10
_DETAILS_SHOWN = 5  # for each finding
_TASK_CHARACTERS_SHOWN = 100


def command(
    path: Annotated[
        str,
        Argument(
            metavar="PATH",
            help="Recordings, a data set, a training run, a checkpoint, an export, or a folder of results.",
        ),
    ],
    card: shared.SourceCard = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Check only the first N episodes.")] = None,
    out: Annotated[
        str | None,
        Option(
            metavar="PAGE",
            help="The HTML file to write. By default, it goes under EMBODIA_HOME, which is ~/.embodia "
            "unless set.",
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
    lines = _data_lines(summary) if summary["kind"] == "data" else inspect_lineage.lines(summary)
    for line in lines:
        say(line)
    if as_json:
        shared.print_json(summary)


def _data_lines(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the lines for recordings or a data set."""
    yield f"{summary['source']} ({summary['format']}): {counted('episode', summary['episodes'])}"
    if summary["embodiment"]:
        yield from _robot_lines(summary)
    else:
        for name, description in summary["streams"].items():
            yield f"  {name}: {description}"
    if summary["successes"] or summary["failures"]:
        yield f"  success  {summary['successes']} yes, {summary['failures']} no"
    if summary["worst_skew"] is not None:
        yield f"  skew     {summary['worst_skew'] * 1000:.1f} ms at worst"
    if summary["messages"]:
        yield f"{counted('message', sum(summary['messages'].values()))}:"
        for topic, count in summary["messages"].items():
            yield f"  {topic}: {count}"
    lineage = summary["lineage"]
    if lineage:
        yield f"The data set has the fingerprint {lineage['fingerprint']}."
        yield from inspect_lineage.of_dataset(lineage)
    yield from summary["notes"]
    yield from summary["problems"]
    yield from _finding_lines(summary)
    yield from _rejection_lines(summary["rejected"])
    yield f"Pictures and plots: {summary['page']}"
    if lineage or _opens_in_place(summary):
        dataset = shlex.quote(summary["source"])
        yield f"To play and edit the episodes: embodia view {dataset}"
        if lineage and summary["findings"]:  # other data sets have no stored findings to choose by
            yield f"To act on a finding: embodia edit {dataset} --finding NAME --drop (or --trim-idle)"
    else:
        yield "To play and edit the episodes, run `embodia ingest` and then `embodia view` on the data set."


def _opens_in_place(summary: dict[str, Any]) -> bool:
    """Tell whether the source is a LeRobot data set on this machine that needs no `ingest`."""
    from embodia.datasets.dataset import Dataset

    if summary["format"] != "lerobot" or summary["rejected"] or not Path(summary["source"]).is_dir():
        return False
    try:
        Dataset(summary["source"])
    except InputError:
        return False
    return True


def _robot_lines(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the facts that are known only with a card."""
    from embodia.datasets.subtasks import describe_credits
    from embodia.embodiment import Embodiment

    robot = Embodiment(**summary["embodiment"])
    cameras = ", ".join(f"{camera.name} ({camera.view})" for camera in robot.cameras)
    state = ", ".join(f"{part.name}: {part}" for part in robot.state)
    action = ", ".join(f"{part.name}: {part}" for part in robot.action)
    tasks = list(summary["tasks"])
    example = f', such as "{tasks[0][:_TASK_CHARACTERS_SHOWN]}"' if tasks else ""
    yield f"  frames   {summary['frames']:,} at {robot.fps:g} Hz"
    yield f"  robot    {robot.robot}"
    yield f"  cameras  {cameras or 'none'}"
    yield f"  state    {state or 'none'}"
    yield f"  action   {action}"
    yield f"  tasks    {len(tasks)}{example}"
    if summary["subtasks"]:
        yield f"  subtasks {describe_credits(summary['subtasks'])}"


def _finding_lines(summary: dict[str, Any]) -> Iterator[str]:
    """Yield every flagged episode's number under each finding, with the details of the first few."""
    from embodia.datasets.findings import episode_list

    total = summary["episodes"]
    if total and not summary["findings"]:
        yield "No findings: every usable episode passed the checks."
    by_name = defaultdict(list)
    for finding in summary["findings"]:
        by_name[finding["name"]].append(finding)
    for name, cases in by_name.items():
        numbers = episode_list(case["episode"] for case in cases)
        yield f"{name} in {len(cases)} of {counted('episode', total)}: {numbers}"
        for case in cases[:_DETAILS_SHOWN]:
            file = case["source"].removeprefix(summary["source"]).lstrip("/: ")
            where = "" if summary["lineage"] or not file else f" ({file})"
            yield f"  episode {case['episode']}{where}: {case['detail']}"
        if len(cases) > _DETAILS_SHOWN:
            yield f"  The page and --json give the details of the other {len(cases) - _DETAILS_SHOWN}."


def _rejection_lines(rejected: list[dict[str, str]]) -> Iterator[str]:
    for rejection in rejected[:_REJECTIONS_SHOWN]:
        yield f"Unusable: {rejection['source']}: {rejection['reason']}"
    if len(rejected) > _REJECTIONS_SHOWN:
        yield f"{len(rejected)} episodes are unusable in all; --json lists them."
