from typing import Annotated, Any

from typer import Argument, Option

from embodia.cli import shared
from embodia.errors import InputError


def command(
    recipe: Annotated[str, Argument(help="A built-in recipe, such as nano-droid, or a YAML file.")],
    data: Annotated[list[str] | None, Option(help="A data set; may be repeated.")] = None,
    card: Annotated[str | None, Option(help="Describes the data sets, or stands in for them.")] = None,
    model: Annotated[str | None, Option(help="A diffusers folder, a hub name or a checkpoint.")] = None,
    nodes: Annotated[int | None, Option(min=1, help="By default, the fewest that are enough.")] = None,
    gpus_per_node: Annotated[int | None, Option(min=1, help="By default, up to 8.")] = None,
    gpu_memory: Annotated[
        float | None, Option(min=0.001, metavar="GIB", help="Of each GPU; by default, an H100's.")
    ] = None,
    tflops: Annotated[float | None, Option(min=0.001, help="A GPU's peak; by default, an H100's.")] = None,
    mfu: Annotated[float | None, Option(min=0.001, max=1, help="The share of it that is reached.")] = None,
    bandwidth: Annotated[float | None, Option(min=0.001, metavar="GBIT/S", help="Of each node.")] = None,
    assignments: shared.Set = None,
    as_json: shared.Json = False,
) -> None:
    """Estimate a training job's memory, traffic and time, and choose its layout."""
    from embodia.pipelines.plan import GPU_MEMORY, plan
    from embodia.training.speed import Hardware

    found = plan(
        recipe,
        data or (),
        card=card,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        gpu_memory=gpu_memory or GPU_MEMORY,
        hardware=Hardware(**shared.overrides(None, tflops=tflops, mfu=mfu, bandwidth=bandwidth)),
        overrides=shared.overrides(assignments, model=model),
    )
    if as_json:
        shared.print_json(found)
    else:
        print("\n".join(f"{label:<22}{text}".rstrip() for label, text in _lines(found)))
    if not found["fits"]:
        raise InputError(found["refusal"])


def _lines(found: dict[str, Any]) -> list[tuple[str, str]]:
    layout, saved, hardware = found["layout"], found["checkpoint_bytes"], found["hardware"]
    trained, total = found["trainable_parameters"], found["total_parameters"]
    levels = {"all": "whole", "cheap": "in their cheap operations"}
    recomputed = [
        f"{n} blocks {levels[level]}" for level, n in layout["recompute"].items() if level in levels
    ]
    held = [
        f"{what} on each {holder}"
        for what, holder in (
            ("gathered weights", layout["weights_held_by"]),
            ("gradient sums", layout["gradients_held_by"]),
        )
        if holder != "nobody"
    ]
    unseen = f"none given, so the card {found['assumed_card']} and prompts that are not cached"
    return [
        ("Parameters", f"{trained:,} of {total:,} train, in {found['trainable_tensors']} tensors"),
        *([("Data", unseen)] if found["assumed_card"] else []),
        ("Cluster", f"--nodes {found['nodes']} --gpus-per-node {found['gpus_per_node']}"),
        ("Passes", f"{layout['accumulation']} in a step, of {layout['micro_batch']} windows on each GPU"),
        ("Sharding", f"{layout['replicas']} x {layout['shard']} (replicas x shards)"),
        ("Held through a step", ", ".join(held) or "only shards"),
        ("Recomputed", ", ".join(recomputed) or "nothing"),
        ("", ""),
        ("Estimates", ""),
        (
            "Peak memory per GPU",
            f"{_size(found['peak_bytes_per_gpu'])} of {_size(found['usable_bytes_per_gpu'])} usable",
        ),
        *((f"  {part}", _size(size)) for part, size in found["peak_bytes_by_part"].items()),
        ("Between nodes", f"{_size(found['bytes_between_nodes'])} into each node in a step"),
        ("Operations", f"{found['flops_per_step']:.3g} FLOPs in a step"),
        ("Checkpoint", f"{_size(saved['policy'])}, and {_size(saved['resume'])} to resume from"),
        ("Time", f"{found['seconds_per_step']:,.2f} s a step, {found['hours']:,.1f} hours in all"),
        (
            "  assuming",
            "an MFU of {mfu:g} of {tflops:g} TFLOP/s, and {bandwidth:g} Gbit/s a node".format(**hardware),
        ),
        ("", "The default rate is an H100's. For another GPU, give --tflops."),
        ("Fits", "yes" if found["fits"] else "no"),
    ]


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
