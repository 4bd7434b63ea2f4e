from typing import Annotated

from typer import Argument, Option

from embodia.cli import evaluate, shared


def command(
    pipeline: Annotated[str, Argument(help="A built-in pipeline, such as demo, or a YAML file.")],
    out: Annotated[str | None, Option(help="Where the stages write. By default, runs/PIPELINE.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the job, and run nothing.")] = False,
    assignments: shared.Set = None,
    as_json: shared.Json = False,
) -> None:
    """Run a whole job: record, ingest, train and evaluate."""
    from embodia.pipelines.pipeline import run
    from embodia.platform.progress import say

    stages = run(pipeline, out, dry_run=dry_run, overrides=shared.overrides(assignments))
    for name, stage in stages.items():
        verb = "would write" if dry_run else "was already in" if stage.reused else "wrote"
        say(f"{name:<7} {verb} {stage.out}")
    if "eval" in stages and not dry_run:
        evaluate.show_scores(stages["eval"].summary, stages["eval"].out, as_json)
    if as_json:
        shared.print_json(
            {"stages": [{"name": n, "out": s.out, "reused": s.reused} for n, s in stages.items()]}
        )
