"""This module holds the command `embodia plan`."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from embodia import api
from embodia.cli import shared
from embodia.errors import InputError
from embodia.wording import counted

type _Row = tuple[str, str]  # a label and its text

_MIB = 2**20
_GIB = 2**30
_RECOMPUTE_LEVELS = {"all": "whole", "cheap": "in their cheap operations"}


def command(
    recipe: shared.Recipe,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="DATASET",
            help="A data set to train on. Repeat the flag for several. Without any, the robot of --card "
            "is assumed.",
        ),
    ] = None,
    card: Annotated[
        str | None,
        shared.card_option(
            "The card of data sets that `embodia ingest` did not make, or of the robot to assume: a "
            "built-in one, such as droid, or a YAML file."
        ),
    ] = None,
    model: shared.Model = None,
    nodes: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="How many machines to plan for. By default, the fewest that are enough."
        ),
    ] = None,
    gpus_per_node: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="How many GPUs each machine has. By default, as few as fit, up to 8."
        ),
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
        Option(
            metavar="N", min=0.001, help="A GPU's peak speed in bf16, in TFLOP/s. By default, that of --gpu."
        ),
    ] = None,
    mfu: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            min=0.001,
            max=1,
            help="The fraction of that peak which training reaches. By default, 0.4.",
        ),
    ] = None,
    bandwidth: Annotated[
        float | None,
        Option(min=0.001, metavar="GBIT/S", help="The network speed of each machine. By default, 400."),
    ] = None,
    cores: Annotated[
        int | None,
        Option(metavar="N", min=1, help="The CPU cores that decode video for each GPU. By default, 8."),
    ] = None,
    rollout_gpus: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="For reinforcement learning: the GPUs that play episodes, beside those that train. By "
            "default, as many as train, unless one GPU can do both.",
        ),
    ] = None,
    episode_steps: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="For reinforcement learning: the steps of an episode. By default, 520."
        ),
    ] = None,
    assignments: Annotated[
        shared.Assignments, shared.set_option("a key of the recipe, as in batch=64")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Estimate the memory and time of a training job.

    It needs no GPU and loads no weights. It shows how `embodia train` or `embodia reinforce` would shard the
    job, and exits with status 2 if the job does not fit.
    """
    plan = api.plan(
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
        rollout_gpus=rollout_gpus,
        episode_steps=episode_steps,
        overrides=shared.overrides(assignments),
    )
    if as_json:
        shared.print_json(plan)
    else:
        print("\n".join(f"{label:<22}{text}".rstrip() for label, text in _rows(plan)))
    if not plan["fits"]:
        raise InputError(plan["refusal"])


def _rows(plan: dict[str, Any]) -> Iterator[_Row]:
    """Yield the whole plan: the job and its layout, and then the estimates."""
    parameters = f"{plan['trainable_parameters']:,} of {plan['total_parameters']:,}"
    yield "Parameters", f"{parameters} train, in {plan['trainable_tensors']} tensors"
    plays = "rollout" in plan
    if plan["assumed_card"] and plays:
        yield "Policy", f"none at hand, so that of `plan_recipe` for the card {plan['assumed_card']}"
    elif plan["assumed_card"]:
        yield "Data", f"none given, so the card {plan['assumed_card']} and prompts that are not cached"
    cluster = f"--nodes {plan['nodes']} --gpus-per-node {plan['gpus_per_node']}"
    if plays and plan["rollout"]["gpus"]:
        cluster += f" --rollout-gpus {plan['rollout']['gpus']}"
    yield "Cluster", cluster
    yield from _layout_rows(plan["layout"], "decision" if plays else "window")
    yield "", ""
    yield "Estimates", ""
    yield from _size_rows(plan)
    if plays:
        yield from _rollout_rows(plan["rollout"], plan["round"])
        yield from _round_time_rows(plan)
    else:
        yield from _time_rows(plan)
    yield from _assumption_rows(plan)
    yield "Fits", "yes" if plan["fits"] else "no"


def _layout_rows(layout: dict[str, Any], sample: str) -> Iterator[_Row]:
    yield (
        "Micro-batches",
        f"{layout['accumulation']} in a step, of {counted(sample, layout['micro_batch'])} on each GPU",
    )
    yield "Sharding", f"{layout['replicas']} x {layout['shard']} (replicas x shards)"
    if layout["expert_parallel"] > 1:
        yield "Experts", f"spread over {layout['expert_parallel']} GPUs, and never gathered"
    holders = {"gathered weights": layout["weights_held_by"], "gradient sums": layout["gradients_held_by"]}
    held = [f"{tensors} on each {holder}" for tensors, holder in holders.items() if holder != "nobody"]
    yield "Held through a step", ", ".join(held) or "only shards"
    if layout["whole_frozen_weights"]:
        yield (
            "Frozen weights",
            "whole on each GPU" + (", but for the experts" if layout["expert_parallel"] > 1 else ""),
        )
    recomputed = [
        f"{counted('block', blocks)} {_RECOMPUTE_LEVELS[level]}"
        for level, blocks in layout["recompute"].items()
        if level in _RECOMPUTE_LEVELS
    ]
    yield "Recomputed", ", ".join(recomputed) or "nothing"


def _size_rows(plan: dict[str, Any]) -> Iterator[_Row]:
    peak = _format_bytes(plan["peak_bytes_per_gpu"])
    yield "Peak memory per GPU", f"{peak} of {_format_bytes(plan['usable_bytes_per_gpu'])} usable"
    for part, size in plan["peak_bytes_by_part"].items():
        yield f"  {part}", _format_bytes(size)
    yield "Between nodes", f"{_format_bytes(plan['bytes_between_nodes'])} into each node in a step"
    yield "Operations", f"{plan['flops_per_step']:.3g} FLOPs in a step"
    policy_size = _format_bytes(plan["checkpoint_bytes"]["policy"])
    resume_size = _format_bytes(plan["checkpoint_bytes"]["resume"])
    yield "Checkpoint", f"{policy_size}, and {resume_size} to resume from"
    if plan["cache_bytes"]:
        yield "Caches", f"{_format_bytes(plan['cache_bytes'])} on disk"


def _time_rows(plan: dict[str, Any]) -> Iterator[_Row]:
    yield "Time", f"{plan['hours']:,.1f} hours in all"
    while_caching = _describe_step(plan["first_pass"])
    once_cached = _describe_step(plan)
    if while_caching == once_cached:
        yield "  each step", once_cached
    else:
        yield "  filling the caches", f"{while_caching}, for {plan['first_pass']['steps']:,} steps"
        yield "  once they are full", once_cached


def _rollout_rows(rollout: dict[str, Any], each: dict[str, Any]) -> Iterator[_Row]:
    """Yield what the rollout workers need, and what `each` round holds."""
    where = f"{counted('GPU', rollout['gpus'])} of their own" if rollout["gpus"] else "the same GPU"
    yield "Rollout workers", f"{rollout['workers']}, on {where}"
    yield "  memory per GPU", _format_bytes(rollout["bytes_per_gpu"])
    episodes = f"{each['episodes']:,} episodes of {each['episode_steps']:,} steps"
    yield (
        "A round",
        f"{episodes}: {each['decisions']:,} decisions, for up to {each['steps']:,} optimizer steps",
    )
    per_rank = _format_bytes(each["bytes_per_rank"])
    yield "  trajectories", f"{_format_bytes(each['bytes'])}, of which {per_rank} in each rank's host memory"
    yield "  new weights", f"{_format_bytes(each['weight_bytes'])} to each node that plays"
    yield "  Ray's object store", f"up to {_format_bytes(rollout['object_store_bytes'])} on a node"


def _round_time_rows(plan: dict[str, Any]) -> Iterator[_Row]:
    each = plan["round"]
    rounds = counted("round", each["count"])
    yield "Time", f"{plan['hours']:,.1f} hours for {rounds}, without the simulators' own time and evaluations"
    yield (
        "  each round",
        f"{each['acting_seconds']:,.1f} s of acting, and {each['learning_seconds']:,.1f} s of learning",
    )


def _assumption_rows(plan: dict[str, Any]) -> Iterator[_Row]:
    rates = "an MFU of {mfu:g} of {tflops:g} TFLOP/s, {cores} cores a GPU, and {bandwidth:g} Gbit/s a node"
    yield "  assuming", rates.format(**plan["hardware"])
    if not plan["gpu"]:
        yield "", "The default rate is an H100's. For another GPU, give --gpu or --tflops."


def _describe_step(figures: dict[str, Any]) -> str:
    """Say how long a step takes, and whether decoding video is what limits it."""
    seconds = figures["seconds_per_step"]
    decoding_seconds = figures["decoding_seconds_per_step"]
    text = f"{seconds:,.2f} s a step"
    if decoding_seconds >= seconds:
        return f"{text}, held up by decoding"
    if decoding_seconds > 0:
        return f"{text}, beside {decoding_seconds:,.2f} s of decoding"
    return text


def _format_bytes(count: float) -> str:
    return f"{count / _GIB:,.1f} GiB" if count >= _GIB else f"{count / _MIB:,.1f} MiB"
