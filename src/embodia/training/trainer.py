"""One rank's policy, optimizer and data, and the step that they take together."""

import time
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from embodia.checkpoints import Manifest, saving
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import Mix, split
from embodia.platform import devices
from embodia.platform.tensors import TensorFiles
from embodia.training import held_out, memory, parallelize
from embodia.training.job import Job
from embodia.training.loader import Share, load_samples
from embodia.training.optimizer import Optimizer


class Trainer:
    def __init__(self, job: Job) -> None:
        self.recipe = recipe = job.recipe
        self.rank, self.ranks, self.device = dist.get_rank(), dist.get_world_size(), devices.current()
        self.dtype: torch.dtype = getattr(torch, recipe.precision)
        self.share = Share.of(recipe, self.rank, self.ranks)
        self.missing_compiler = devices.missing_compiler(self.device) if recipe.compile else None
        self.compiled = recipe.compile and not self.missing_compiler
        self.peak_flops = devices.peak_flops(self.device, self.dtype)

        self.policy = job.spec.build(self.dtype)
        datasets = [Dataset(path, job.card) for path in job.data]
        robots = [job.spec.robot_for(dataset.embodiment) for dataset in datasets]
        training, held = zip(
            *(split(dataset, recipe.data, self.policy.window) for dataset in datasets), strict=True
        )
        self.held_out = list(zip(robots, held, strict=True))

        parallelize.shard(self.policy.units(), init_device_mesh(self.device.type, (self.ranks,)), self.dtype)
        self.policy.load_for_training(self.device, training, recipe.seed, self.compiled)
        blocks = [block for unit in self.policy.units() if unit.trains for block in unit.blocks]
        self.recompute, self.may_not_fit = self._choose_recomputation(len(blocks))
        parallelize.accelerate(blocks, self.recompute, self.compiled)

        self.optimizer = Optimizer(self.policy.parameter_groups(), recipe.optimizer, recipe.steps)
        exact = {parameter for unit in self.policy.units() for parameter in unit.exact_parameters()}
        self._dtypes = {
            n: torch.float32 if p in exact else self.dtype for n, p in self.optimizer.parameters.items()
        }
        if job.resume:
            self.optimizer.restore(
                TensorFiles(job.resume.resume_files(self.rank, self.ranks)), job.resume.step
            )
        mix = Mix(training, recipe.data, recipe.seed)
        self.loads = load_samples(self.policy, robots, mix, recipe, self.share, self.optimizer.done)

    def _choose_recomputation(self, blocks: int) -> tuple[list[memory.Recompute], bool]:
        if self.recipe.recompute != "auto":
            return [self.recipe.recompute] * blocks, False
        limit = memory.USABLE * devices.memory(self.device)
        limit = self.recipe.memory_gib * 2**30 if self.recipe.memory_gib else limit
        footprint = self.policy.footprint(self.share.micro_batch, self.share.load_size)
        held = memory.parameter_bytes(self.policy.units(), self.dtype.itemsize, self.recipe.optimizer.ema)
        budget = limit - held - footprint.fixed
        levels = memory.choose(footprint, blocks, budget)
        return levels, memory.activation_bytes(footprint, levels) > budget

    def save(self, job: Job) -> None:
        about = Manifest(
            step=self.optimizer.done, precision=self.recipe.precision, policy=job.spec, sha256={}
        )
        saving.save(job.run, about, self.optimizer.parameters, self.optimizer.state, self._dtypes)

    def step(self) -> dict[str, float]:
        """One optimizer step. The host waits for the device once, at the end, to read the measurements."""
        started, lr = time.perf_counter(), self.optimizer.lr
        sums: dict[str, Any] = defaultdict(float)
        waited = flops = 0.0
        for load in self.share.loads:
            asked = time.perf_counter()
            samples = next(self.loads)
            waited += time.perf_counter() - asked
            flops += self.policy.flops(samples)
            encoded = self.policy.encode(samples)
            for places in load:
                losses = self.policy.loss(encoded[places.start - load[0].start : places.stop - load[0].start])
                # FSDP2 averages gradients over the ranks.
                (losses["loss"].sum() * (self.ranks / self.recipe.batch)).backward()
                for name, values in losses.items():
                    sums[name] += values.detach().sum() / self.recipe.batch
        gradient_norm = self.optimizer.step()

        host = torch.tensor([flops, waited, devices.peak_memory(self.device)])
        by_rank = self._from_all_ranks(
            torch.cat([torch.stack(list(sums.values())), devices.upload(host, self.device)])
        )
        seconds = time.perf_counter() - started
        return {
            "step": self.optimizer.done,
            **dict(zip(sums, by_rank[:, :-3].sum(0).tolist(), strict=True)),
            "gradient_norm": gradient_norm.item(),
            "lr": lr,
            "samples_per_second": self.recipe.batch / seconds,
            "mfu": by_rank[:, -3].mean().item() / seconds / self.peak_flops,
            "data_wait_seconds": by_rank[:, -2].max().item(),
            "peak_memory_bytes": int(by_rank[:, -1].max()),
        }

    def _from_all_ranks(self, values: Tensor) -> Tensor:
        gathered = values.new_empty(self.ranks * len(values))
        dist.all_gather_single(gathered, values)
        return gathered.view(self.ranks, -1).cpu()

    def measure_held_out(self) -> dict[str, float]:
        micro_batch = Share.of(self.recipe, 0, self.ranks).micro_batch  # the same on every rank
        return held_out.measure(
            self.policy, self.held_out, self.recipe.held_out_windows, micro_batch, self.device
        )
