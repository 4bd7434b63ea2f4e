"""This module holds the command `embodia plan`."""

from typing import Annotated, Any

from typer import Argument, Option

from embodia import api
from embodia.cli import shared
from embodia.errors import InputError


def command(
    recipe: Annotated[str, Argument(help=shared.RECIPE_HELP)],
    data: Annotated[
        list[str] | None,
        Option(
            help="A data set to train on. Repeat the flag for several. Without any, the robot of --card "
            "is assumed."
        ),
    ] = None,
    card: Annotated[
        str | None,
        Option(
            help="The card of data sets that `embodia ingest` did not make, or of the robot to assume: a "
            "built-in one, such as droid, or a YAML file."
        ),
    ] = None,
    model: shared.Model = None,
    nodes: Annotated[
        int | None,
        Option(min=1, help="How many machines to plan for. By default, the fewest that are enough."),
    ] = None,
    gpus_per_node: Annotated[
        int | None, Option(min=1, help="How many GPUs each machine has. By default, as few as fit, up to 8.")
    ] = None,
    gpu: Annotated[
        str | None,
        Option(metavar="NAME", help="The GPU to plan for, such as 4090, L40S or A100. By default, H100."),
    ] = None,
    gpu_memory: Annotated[
        float | None,
        Option(min=0.001, metavar="GIB", help="The free memory of each GPU. By default, that of --gpu."),
    ] = None,
    tflops: Annotated[
        float | None,
        Option(min=0.001, help="A GPU's peak speed in bf16, in TFLOP/s. By default, that of --gpu."),
    ] = None,
    mfu: Annotated[
        float | None,
        Option(min=0.001, max=1, help="The fraction of that peak which training reaches. By default, 0.4."),
    ] = None,
    bandwidth: Annotated[
        float | None,
        Option(min=0.001, metavar="GBIT/S", help="The network speed of each machine. By default, 400."),
    ] = None,
    cores: Annotated[
        int | None, Option(min=1, help="The CPU cores that decode video for each GPU. By default, 8.")
    ] = None,
    assignments: Annotated[
        shared.Assignments, shared.set_option("a key of the recipe, as in batch=64")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Estimate the memory and time of a training job.

    It needs no GPU and loads no weights. It shows how `embodia train` would shard the job, and exits with
    status 2 if the job does not fit.
    """
    found = api.plan(
        recipe,
        data or (),
        card=card,
        model=model,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        gpu=gpu,
        gpu_memory=gpu_memory,
        tflops=tflops,
        mfu=mfu,
        bandwidth=bandwidth,
        cores=cores,
        overrides=shared.overrides(assignments),
    )
    if as_json:
        shared.print_json(found)
    else:
        print("\n".join(f"{label:<22}{text}".rstrip() for label, text in _lines(found)))
    if not found["fits"]:
        raise InputError(found["refusal"])


def _lines(found: dict[str, Any]) -> list[tuple[str, str]]:
    layout, saved = found["layout"], found["checkpoint_bytes"]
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
        *([("Frozen weights", "whole on each GPU")] if layout["whole_frozen_weights"] else []),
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
        *([("Caches", f"{_size(found['cache_bytes'])} on disk")] if found["cache_bytes"] else []),
        *_time_lines(found),
        ("Fits", "yes" if found["fits"] else "no"),
    ]


def _time_lines(found: dict[str, Any]) -> list[tuple[str, str]]:
    def step(figures: dict[str, Any]) -> str:
        seconds, decoding = figures["seconds_per_step"], figures["decoding_seconds_per_step"]
        if decoding >= seconds:
            return f"{seconds:,.2f} s a step, held up by decoding"
        return f"{seconds:,.2f} s a step" + f", beside {decoding:,.2f} s of decoding" * (decoding > 0)

    first, hardware = found["first_pass"], found["hardware"]
    lines = [("Time", f"{found['hours']:,.1f} hours in all")]
    if step(first) == step(found):
        lines += [("  each step", step(found))]
    else:
        lines += [("  filling the caches", f"{step(first)}, for {first['steps']:,} steps")]
        lines += [("  once they are full", step(found))]
    rates = "an MFU of {mfu:g} of {tflops:g} TFLOP/s, {cores} cores a GPU, and {bandwidth:g} Gbit/s a node"
    lines += [("  assuming", rates.format(**hardware))]
    if not found["gpu"]:
        lines += [("", "The default rate is an H100's. For another GPU, give --gpu or --tflops.")]
    return lines


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
