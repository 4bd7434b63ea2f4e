"""One rank's policy, optimizer and data, and the step that they take together."""

import time
from collections import defaultdict
from dataclasses import replace
from statistics import fmean, median_low
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from embodia.checkpoints import Checkpoint, Manifest
from embodia.checkpoints.saving import Saver
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import Mix, split
from embodia.platform import compiling, devices, host_memory, torch_compat
from embodia.platform.tensors import TensorFiles
from embodia.training import held_out, out_of_memory
from embodia.training.distributed import parallelize
from embodia.training.distributed.groups import Groups, find_cluster
from embodia.training.estimate import layouts
from embodia.training.job import TrainJob
from embodia.training.layout import Layout
from embodia.training.loader import load_samples, thread_count
from embodia.training.optimizer import Optimizer


def settle_compiling(job: TrainJob) -> TrainJob:
    """Return the job, changed to run eagerly if some rank cannot compile. Every rank calls it."""
    recipe, dtype = job.recipe, getattr(torch, job.recipe.precision)
    if not recipe.compile:
        return job
    obstacles = [compiling.obstacle(devices.current(), dtype)] * dist.get_world_size()
    dist.all_gather_object(obstacles, obstacles[0])
    if not any(obstacles):
        return job
    datasets = map(Dataset, job.data, job.cards)
    windows = [split(dataset, recipe.data, recipe.policy.window)[0] for dataset in datasets]
    return replace(
        job,
        recipe=recipe.model_copy(update={"compile": False}),
        workload=recipe.policy.workload(job.spec, windows, dtype, False),  # eager code needs more memory
        compile_obstacle=next(filter(None, obstacles)),
    )


def choose_layout(job: TrainJob) -> Layout:
    """Plan for the ranks and the free memory that there are now. Every rank calls it."""
    cluster = find_cluster(job.recipe, devices.current(), job.per_node, out_of_memory.limit(job))
    layout = layouts.choose(job.recipe, job.workload, cluster)
    if not layouts.fits(job.recipe, job.workload, layout):
        raise layouts.refusal(job.recipe, job.workload, layout)
    return layout


class Trainer:
    def __init__(self, job: TrainJob, layout: Layout, resume: Checkpoint | None = None) -> None:
        self.job, self.layout, self.device = job, layout, devices.current()
        self.recipe = recipe = job.recipe
        self.dtype: torch.dtype = getattr(torch, recipe.precision)
        self.compiled = recipe.compile
        self.peak_flops = devices.peak_flops(self.device, self.dtype)

        self.policy = policy = job.spec.build(self.dtype)
        datasets = list(map(Dataset, job.data, job.cards))
        robots = [job.spec.robot_for(dataset.embodiment) for dataset in datasets]
        training, held = zip(*(split(one, recipe.data, policy.window) for one in datasets), strict=True)
        self.held_out = list(zip(robots, held, strict=True))

        self.groups = Groups(layout)
        reduce_dtype = torch.float32 if recipe.fp32_gradient_sums else self.dtype
        self.sharding = parallelize.Sharding(
            policy.units(), layout, self.groups, self.device, self.dtype, reduce_dtype
        )
        policy.load_for_training(self.device, training, recipe.seed, self.compiled, self.groups.sequence)
        blocks = [block for unit in policy.units() if unit.trains for block in unit.blocks]
        parallelize.accelerate(blocks, layout.recompute, self.compiled)
        # Collectives make all ranks equally slow. Inside FSDP2's hooks, a rank's time is its own.
        self._own_time = devices.Stopwatch(self.device)
        for block in blocks:
            block.register_forward_pre_hook(self._own_time.start)
            block.register_forward_hook(self._own_time.stop, prepend=True)

        self.optimizer = Optimizer(policy.parameter_groups(), recipe.optimizer, recipe.steps, layout.replicas)
        if resume:
            files = resume.resume_files(self.groups.shard.rank(), layout.shard)
            self.optimizer.restore(TensorFiles(files), resume.step)
        exact = {parameter for unit in policy.units() for parameter in unit.exact_parameters()}
        dtypes = {
            n: torch.float32 if p in exact else self.dtype for n, p in self.optimizer.parameters.items()
        }
        self.saver = Saver(job.run, self.optimizer.parameters, dtypes, writes=dist.get_rank() < layout.shard)

        reader, costs = dist.get_rank() // layout.sequence, [one.flops for one in job.workload.samples]
        mix, self.local_batch = Mix(training, recipe.data, recipe.seed), layout.local_batch(reader)
        self.loads = load_samples(policy, robots, mix, costs, recipe, layout, reader, self.optimizer.done)
        if self.device.type == "cpu":
            host_memory.keep_freed()

    def save(self) -> None:
        step, precision = self.optimizer.done, self.recipe.precision
        with self.groups.patient():
            manifest = Manifest(
                step=step, precision=precision, policy=self.job.spec, training=self.job.lineage
            )
            self.saver.begin(manifest, self.optimizer.state)

    def work(self) -> tuple[dict[str, Tensor], Tensor, float, float]:
        """One optimizer step, in which the host never waits for the device.

        It returns this rank's part of the losses, the gradient's norm, FLOPs, and seconds waited for data.
        """
        sums: dict[str, Any] = defaultdict(float)
        waited = flops = 0.0
        weight = 1 / (self.recipe.batch * self.layout.sequence)
        self.sharding.before_step(self.optimizer.done)
        for load in self.local_batch.loads:
            asked = time.perf_counter()
            samples = next(self.loads)
            waited += time.perf_counter() - asked
            flops += self.policy.flops(samples) / self.layout.sequence
            encoded = self.policy.encode(samples)
            for places in load:
                self.sharding.before_micro_batch(last=places == self.local_batch.micro_batches[-1])
                losses = self.policy.loss(encoded[places.start - load[0].start : places.stop - load[0].start])
                (losses["loss"].sum() * weight).backward()
                for name, values in losses.items():
                    sums[name] += values.detach().sum() * weight
            del encoded
        gradient_norm = self.optimizer.step(sums["loss"])
        self.sharding.after_step()
        return sums, gradient_norm, flops, waited

    def step(self) -> dict[str, float]:
        """One optimizer step, and its measurements over all ranks."""
        started, lr = time.perf_counter(), self.optimizer.lr
        sums, gradient_norm, flops, waited = self.work()
        busy = waited + 3 * self._own_time.read()  # backward takes twice as long as forward
        host = torch.tensor([flops, waited, busy, devices.peak_memory(self.device)])
        measured = torch.cat([torch.stack(list(sums.values())), devices.upload(host, self.device)])
        *totals, all_flops, waits, busy_times, peaks = _from_all_ranks(measured).T.tolist()
        seconds = time.perf_counter() - started
        return {
            "step": self.optimizer.done,
            **dict(zip(sums, map(sum, totals), strict=True)),
            "gradient_norm": gradient_norm.item(),
            "lr": lr,
            "samples_per_second": self.recipe.batch / seconds,
            "mfu": fmean(all_flops) / seconds / self.peak_flops,
            "data_wait_seconds": max(waits),
            "peak_memory_bytes": int(max(peaks)),
            "slowest_rank": busy_times.index(max(busy_times)),
            "slowest_rank_lag_seconds": max(busy_times) - median_low(busy_times),
        }

    def measure_held_out(self) -> dict[str, float]:
        count, threads = self.recipe.held_out_windows, thread_count(self.recipe)
        with self.groups.patient():  # a rank may have to compile the VAE for another number of clips
            measured = held_out.measure(self.policy, self.held_out, count, self.layout, self.device, threads)
        self._own_time.read()
        return measured


def _from_all_ranks(values: Tensor) -> Tensor:
    gathered = values.new_empty(dist.get_world_size() * len(values))
    torch_compat.all_gather_single(gathered, values)
    return gathered.view(-1, len(values))
