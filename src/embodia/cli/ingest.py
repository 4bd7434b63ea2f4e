from typing import Annotated

from typer import Argument, Option

from embodia.cli import shared


def command(
    source: Annotated[
        str, Argument(help="A folder or file of recordings, an fsspec URL or a hub repository.")
    ],
    out: Annotated[str, Argument(help="The data set to make: a folder, or s3://BUCKET/FOLDER.")],
    card: Annotated[str | None, Option(help="A built-in card or a YAML file.")] = None,
    task: Annotated[str | None, Option(help="The instruction for episodes that have none.")] = None,
    fps: Annotated[float | None, Option(min=0.01, help="The rate of the recordings.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Take only the first N episodes.")] = None,
    strict: Annotated[bool, Option("--strict", help="Stop if an episode cannot be used.")] = False,
    append: Annotated[bool, Option("--append", help="Add to a data set that another source made.")] = False,
    workers: Annotated[int | None, Option(min=1, help="At most N at once; by default one a core.")] = None,
    assignments: shared.Set = None,
    as_json: shared.Json = False,
) -> None:
    """Turn recordings into a LeRobot v3 data set."""
    from embodia.platform.progress import say
    from embodia.stages.ingest.stage import ingest

    overrides = shared.overrides(assignments)
    result = ingest(
        source,
        out,
        card=card,
        task=task,
        fps=fps,
        limit=limit,
        strict=strict,
        append=append,
        workers=workers,
        overrides=overrides,
    )
    for note in result.summary["notes"]:
        say(note)
    if (skew := result.summary["worst_skew"]) is not None:
        say(f"The worst skew between a frame and a stream's nearest sample is {skew * 1000:.1f} ms.")
    if found := result.summary["findings"]:
        counts = ", ".join(f"{name} in {count}" for name, count in found.items())
        say(f"Findings, by episodes: {counts}. `embodia inspect` shows them.")
    shared.say_rejections(result.summary["rejected"], "meta/embodia.json")
    say(f"{result.summary['episodes']} episodes and {result.summary['frames']} frames are in {result.out}")
    if as_json:
        shared.print_json(result.summary)
