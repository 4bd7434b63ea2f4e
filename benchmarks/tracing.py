"""Watches a training step: its collectives and its memory, on real ranks or as one of many fake ones."""

import contextlib
import gc
import json
from collections import Counter
from dataclasses import asdict
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from embodia.datasets.dataset import Dataset
from embodia.platform import devices
from embodia.platform.config import settings
from embodia.platform.tensors import local
from embodia.policies.cosmos3 import define, policy, tiny
from embodia.policies.cosmos3.transforms import prompt
from embodia.stages.train.stage import plan_job
from embodia.training import trainer as trainer_module
from embodia.training.recipe import Recipe
from embodia.training.setup import build_trainer
from tests import robots

WAN_VAE = tiny.VAE | {"base_dim": 160, "num_res_blocks": 2}


class Collectives(TorchDispatchMode):
    """Adds up the collectives whose group spans nodes.

    `payload` is the whole tensor that one of this rank's collectives gathers or reduces, and twice that for
    an all-reduce. `wire` is what its node must receive for all its ranks, if each byte enters once.
    """

    def __init__(self, per_node):
        super().__init__()
        self.per_node, self.payload, self.wire = per_node, Counter(), 0.0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(issubclass(kind, dist.tensor.DTensor) for kind in types):
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        groups = [dist.ProcessGroup.unbox(a) for a in args if "ProcessGroup" in _script_type(a)]
        if function.namespace == "_c10d_functional" and isinstance(args[-1], str):
            groups = [dist.distributed_c10d._resolve_process_group(args[-1])]
        for group in groups:
            size = max(t.nbytes for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor))
            self._count(function.__name__.partition(".")[0].strip("_"), size, group)
        return result

    def _count(self, name, size, group):
        nodes = len({rank // self.per_node for rank in dist.get_process_group_ranks(group)})
        if nodes > 1:
            size *= 2 if name.replace("_", "") == "allreduce" else 1
            groups_in_node = self.per_node * nodes / group.size()
            self.payload[name] += size
            self.wire += size * (1 - 1 / nodes) * (self.per_node if "alltoall" in name else groups_in_node)


def _script_type(value):
    return str(value._type()) if isinstance(value, torch.ScriptObject) else ""


class Memory(MemTracker):
    """PyTorch's tracker, without its figures by module, which allow only one call of each."""

    def _pre_fw_hook(self, *_):
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook

    def hold(self, trainer):
        modules = [unit.root for unit in trainer.policy.units()] + [trainer.policy.vae]
        state = [tensor for tensors in trainer.optimizer.state.values() for tensor in tensors.values()]
        weights = [local(parameter) for module in modules for parameter in module.parameters()]
        self.track_external(*weights, *state, *trainer.policy.prompts._kept.values())
        return self

    @property
    def peak(self):
        return self.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def peak_tensor_bytes(work, device):
    """Of real tensors, those that exist already included."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        work()
        return devices.peak_memory(device)
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter) and not t.is_meta]
    held = peak = sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )
    del tensors
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        work()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    for event in sorted(changes, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def droid_tokenizer():
    """One that gives DROID's prompts about the 149 tokens that NVIDIA's does."""
    form = prompt.PromptForm(
        "json", prompt.framing(["wrist", "exterior", "exterior"]), (544, 736), 15, 32, 33
    )
    texts = [form(task, 0) for task in robots.TASKS] + [prompt.framing(["exterior", "wrist"])]
    tokenizers = [tiny.make_tokenizer(texts, longest) for longest in range(3, 9)]
    return min(tokenizers, key=lambda tokenizer: abs(len(tokenizer.encode(texts[0])) + 10 - 149))


def weightless_job(folder, arch, keys):
    """The recipe super-droid, on made-up recordings of DROID's shape, for a model folder with no weights."""
    model, data = folder / "model", folder / "data"
    if not data.exists():
        robots.make_dataset(data, robots.DROID, episodes=3, frames=64, size=(360, 640))
        droid_tokenizer().save_pretrained(model / "text_tokenizer")
    for part, config in (("transformer", asdict(arch) | {"action_gen": True}), ("vae", WAN_VAE)):
        (model / part).mkdir(exist_ok=True)
        (model / part / "config.json").write_text(json.dumps(config))
    recipe = settings.load("recipe", "super-droid", Recipe, {"model": str(model), "compile": False} | keys)
    with mock.patch.object(define, "check_model", lambda _: arch):
        return plan_job(recipe, [Dataset(data)], folder)


@contextlib.contextmanager
def fake_ranks(ranks):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with mock.patch.object(devices, "current", lambda: torch.device("cpu")):
            yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def fake_trainer(job, layout):
    """The layout's first rank. Only reading the weights is left out: tensors have sizes and no values."""
    from diffusers import AutoencoderKLWan

    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fill(module, device, _):
        with mode:
            module.to_empty(device=device)

    def load_autoencoder(folder):
        with torch.device("meta"):
            return AutoencoderKLWan.from_config(json.loads((folder / "vae/config.json").read_text()))

    def place(encoder, device, dtype):
        fill(torch.nn.Module.to(encoder, dtype), device, None)
        return encoder

    def keep_all(reader, prompts, original=policy.PromptReader.keep_all):
        with mode:
            original(reader, prompts)

    def optimizer(*arguments, original=trainer_module.Optimizer):
        with mode:
            return original(*arguments)

    replaced = {"fill": fill, "load_autoencoder": load_autoencoder, "Weights": mock.Mock()}
    with (
        fake_ranks(layout.cluster.ranks),
        mock.patch.multiple(policy, **replaced),
        mock.patch.object(policy.VideoEncoder, "to", place),
        mock.patch.object(policy.cost, "encoder_flops", lambda *_: 0),
        mock.patch.object(policy.PromptReader, "keep_all", keep_all),
        mock.patch.object(trainer_module, "Optimizer", optimizer),
    ):
        trainer = build_trainer(job, layout)
        with contextlib.closing(trainer), mode:
            yield trainer
