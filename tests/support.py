"""Tiny models, jobs and commands for the tests."""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EMBODIA = str(Path(sys.executable).with_name("embodia"))

SHORT_DEMO = [
    "data.pushcube.episodes=3",
    "train.set.steps=6",
    "train.set.save_every=3",
    "train.set.compile=false",
    "eval.set.episodes=2",
    "eval.set.videos=1",
]
_SIZES = {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "head_dim": 16,  # so the queries are wider than the model, as in Super
    "rope_axes_dim": [4, 2, 2],
}
BACKBONES = {
    "qwen": _SIZES | {"rope_theta": 5e6, "sound_gen": True, "sound_dim": 8},
    "edge": _SIZES
    | {"rope_theta": 1e8, "rms_norm_eps": 1e-5, "hidden_act": "relu2"}
    | {"qk_norm_for_text": False, "use_und_k_norm_for_gen": True},
}


def sample(name):
    path = ROOT.parent / "shared/samples" / name
    if not path.exists():
        pytest.skip(f"the third-party sample {name} is not beside the checkout")
    return path


def write_model(folder, backbone):
    """Written by diffusers, in several files as NVIDIA's are."""
    import torch
    from diffusers import Cosmos3OmniTransformer

    from embodia.policies.cosmos3 import tiny
    from tests.robots import TASKS

    statistics = {
        "latents_mean": torch.linspace(-0.1, 0.1, 48).tolist(),
        "latents_std": torch.linspace(0.1, 0.3, 48).tolist(),
    }
    tiny.write(
        folder, tiny.make_tokenizer(TASKS, longest_token=8), transformer=BACKBONES[backbone], vae=statistics
    )
    transformer = Cosmos3OmniTransformer.from_pretrained(folder / "transformer")
    torch.manual_seed(1)
    for name, parameter in transformer.named_parameters():
        if parameter.ndim == 1:  # norms of 1 and an embedding of 0 would hide mistakes
            parameter.data = parameter + 0.2 * torch.randn_like(parameter)
        elif name.startswith("action_proj"):
            parameter.data = parameter * 0.1
    next((folder / "transformer").glob("*.safetensors")).unlink()
    transformer.save_pretrained(folder / "transformer", max_shard_size="500KB")
    return folder


def job(run, model, data, /, card=None, **keys):
    """The `tiny` recipe with NVIDIA's objective. In `keys`, __ stands for a dot."""
    from embodia.datasets.dataset import Dataset
    from embodia.platform.config import settings
    from embodia.stages.train.stage import plan_job
    from embodia.training.recipe import Recipe

    keys = {
        "model": str(model),
        "batch": 4,
        "steps": 3,
        "compile": False,
        "save_untrained": False,
        "policy__robot": {"canvas": [96, 96]},
        "policy__prompt_dropout": 0.2,
        "policy__sampling_steps": 2,
        "optimizer": {"lr": 1e-3, "decay_steps": 10},
    } | keys
    recipe = settings.load("recipe", "tiny", Recipe, {key.replace("__", "."): v for key, v in keys.items()})
    run.mkdir(parents=True, exist_ok=True)
    return plan_job(recipe, [Dataset(path, card) for path in data], run)


def unsharded_policy(job):
    """The job's policy ready to train on the CPU, and each data set's windows."""
    import torch

    from embodia.datasets.dataset import Dataset
    from embodia.datasets.mix import split

    policy = job.spec.build(torch.float32)
    data = [split(Dataset(path), job.recipe.data, policy.window)[0] for path in job.data]
    policy.load_for_training(torch.device("cpu"), data, seed=0, compiled=False)
    return policy, data


def acting_policy(checkpoint, compiled=False):
    import torch

    policy = checkpoint.spec.build(torch.float32)
    policy.load_for_acting(torch.device("cpu"), checkpoint.trained, compiled)
    return policy


def train(job):
    """In this process, which needs the fixture `one_rank`."""
    from embodia.training import loop

    loop.train(job)
    return job.run


def trainer(job):
    from embodia.training.setup import build_trainer, choose_layout

    return build_trainer(job, choose_layout(job))


def train_on_ranks(job, ranks, per_node=None, **layout):
    """`layout` overrides what the plan chose."""
    on_ranks(ranks, _train_laid_out, replace(job, per_node=per_node), layout)
    return job.run


def _train_laid_out(job, changes):
    from embodia.training import loop

    chosen = loop.choose_layout
    loop.choose_layout = lambda job: replace(chosen(job), **changes)
    loop.train(job)


def on_ranks(ranks, function, *arguments):
    """What `function` returns on the first rank."""
    with started_ranks(ranks, function, *arguments) as (processes, result):
        for process in processes:
            process.join(600)
            assert process.exitcode == 0
        return json.loads(result.read_text())


@contextlib.contextmanager
def started_ranks(ranks, function, *arguments):
    """On the CPU, without Ray. They fork from a process that has done the imports. 0 joins no group."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["embodia.training.loop", "embodia.policies.cosmos3.policy", "tests.preload"]
    )
    with tempfile.TemporaryDirectory() as folder:
        shared = (ranks, Path(folder), dict(os.environ), partial(function, *arguments))
        processes = [context.Process(target=_rank, args=(rank, *shared)) for rank in range(ranks or 1)]
        for process in processes:
            process.start()
        try:
            yield processes, Path(folder, "0.json")
        finally:
            for process in processes:
                process.kill()
                process.join()


def _rank(rank, ranks, folder, environment, function):
    import torch
    import torch.distributed as dist

    os.environ.update(environment, CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    if ranks:
        dist.init_process_group(
            "gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=ranks
        )
    (folder / f"{rank}.json").write_text(json.dumps(function(), default=str))
    if ranks:
        dist.destroy_process_group()


def events(run, name):
    lines = (run / "events.jsonl").read_text().split("\n")[:-1]
    return [row for row in map(json.loads, lines) if row["event"] == name]


def wait_until(condition, process, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.1)


def metrics(run, name="loss"):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


def tensors(folder):
    from safetensors.torch import load_file

    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def embodia(*arguments, **options):
    return subprocess.run(
        [EMBODIA, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def embodia_json(*arguments, **options):
    finished = embodia(*arguments, "--json", **options)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)
