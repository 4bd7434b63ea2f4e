"""This module holds the trainer, which takes optimizer steps on one rank."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from statistics import fmean, median_low
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from embodia.checkpoints import Checkpoint, Manifest
from embodia.checkpoints.saving import Saver
from embodia.platform import devices, host_memory, torch_compat
from embodia.platform.tensors import TensorFiles
from embodia.training import held_out, unreadable
from embodia.training.distributed import parallelize
from embodia.training.distributed.groups import Groups
from embodia.training.job import TrainJob
from embodia.training.layout import Layout
from embodia.training.objective import Objective
from embodia.training.optimizer import Optimizer
from embodia.training.prefetch import thread_count
from embodia.training.source import SampleQueue, SampleSource

_STEP_PER_FORWARD_TIME = 3  # backward takes twice as long as forward


class Encoder(Protocol):
    """An encoder is the part of `Policy` that takes the samples which a source gives."""

    def encode(self, samples: Sequence[Any]) -> list[Any]: ...

    def flops(self, samples: Sequence[Any]) -> float: ...


class StepWork(NamedTuple):
    """These are one rank's figures of one optimizer step."""

    losses: dict[str, Tensor]  # this rank's part of each global mean
    gradient_norm: Tensor
    flops: float
    data_wait_seconds: float


class Trainer:
    """The trainer shards an objective's model, and minimises its loss on the samples of a source.

    Every rank builds one, and calls the same methods in the same order.
    """

    def __init__(
        self,
        job: TrainJob,
        layout: Layout,
        objective: Objective,
        source: SampleSource,
        resume: Checkpoint | None = None,
    ) -> None:
        self.job = job
        self.recipe = job.recipe
        self.layout = layout
        self.objective = objective
        self.policy = objective.policy
        self.source = source
        self.device = devices.current()
        self.dtype: torch.dtype = getattr(torch, self.recipe.precision)
        self.compiled = self.recipe.compile
        self.peak_flops = devices.peak_flops(self.device, self.dtype)
        self.groups = Groups(layout)
        self.local_batch = layout.local_batch(dist.get_rank() // layout.sequence)

        objective_modules = self._objective_modules()  # loading may drop a frozen unit of the policy
        self._shard_and_load()
        self._after_loading()
        self._build_optimizer(objective_modules)
        if resume:
            files = resume.resume_files(self.groups.shard.rank(), layout.shard)
            self.optimizer.restore(TensorFiles(files), resume.step)
            source.load_state_dict(resume.source_state)
        self.saved_step = self.optimizer.done if resume else None  # that of the latest checkpoint
        self.samples = SampleQueue(source.batches(self.optimizer.done))
        if self.device.type == "cpu":
            host_memory.keep_freed()

    @property
    def encoder(self) -> Encoder:
        """What takes the source's samples through the frozen parts."""
        return self.policy

    def _objective_modules(self) -> nn.ModuleList:
        """Return the modules that the objective adds to the policy's, such as a critic."""
        policy_roots = [unit.root for unit in self.policy.units()]
        return nn.ModuleList(unit.root for unit in self.objective.units() if unit.root not in policy_roots)

    def _shard_and_load(self) -> None:
        """Shard the model, read this rank's weights, and wrap its blocks for recomputation and timing."""
        recipe = self.recipe
        reduce_dtype = torch.float32 if recipe.fp32_gradient_sums else self.dtype
        self.sharding = parallelize.Sharding(
            self.objective.units(), self.layout, self.groups, self.device, self.dtype, reduce_dtype
        )
        data = getattr(self.source, "training", ())
        self.policy.load_for_training(self.device, data, recipe.seed, self.compiled, self.groups.sequence)
        blocks = [block for unit in self.policy.units() if unit.trains for block in unit.blocks]
        parallelize.recompute_and_compile(blocks, self.layout.recompute, self.compiled)
        # Collectives make all ranks equally slow. To find a slow one, time its blocks inside FSDP2's hooks.
        self._forward_time = devices.Stopwatch(self.device)
        for block in blocks:
            block.register_forward_pre_hook(self._forward_time.start)
            block.register_forward_hook(self._forward_time.stop, prepend=True)

    def _after_loading(self) -> None:
        """Do what a subclass needs the starting weights for. A resumed run's own replace them next."""

    def _build_optimizer(self, objective_modules: nn.Module) -> None:
        """Build the optimizer, and the saver of its state."""
        groups = self.policy.parameter_groups()
        in_fp32 = {parameter for unit in self.policy.units() for parameter in unit.exact_parameters()}
        self.acting_dtypes = {
            name: torch.float32 if parameter in in_fp32 else self.dtype
            for _, group in groups
            for name, parameter in group.items()
        }
        objective_parameters = {
            name: parameter
            for name, parameter in objective_modules.named_parameters("objective")
            if parameter.requires_grad
        }
        if objective_parameters:
            groups = [*groups, (getattr(self.objective, "lr_factor", 1.0), objective_parameters)]
        self.optimizer = Optimizer(groups, self.recipe.optimizer, self.recipe.steps, self.layout.replicas)
        writes = dist.get_rank() < self.layout.shard  # only HSDP's first replica does
        self.saver = Saver(self.job.run, self.optimizer.parameters, self.acting_dtypes, writes)

    def close(self) -> None:
        """Stop preparing samples."""
        self.samples.close()

    def save(self) -> None:
        """Begin a checkpoint of the present step. It is written while training goes on."""
        source_state = self.source.state_dict()
        if source_state and len(self.samples):
            raise RuntimeError(
                "The sample source gave samples for the next step, which a resumed run would skip."
            )
        manifest = Manifest(
            step=self.optimizer.done,
            precision=self.recipe.precision,
            policy=self.job.spec,
            training=self.job.lineage,
        )
        with self.groups.long_timeout():
            self.saver.begin(manifest, self.optimizer.state, source_state)
        self.saved_step = self.optimizer.done

    def work(self, loading: Callable[[], AbstractContextManager[None]] = nullcontext) -> StepWork:
        """Take one optimizer step, in which the host never waits for the device, unless `loading` does.

        Each load's samples are taken inside that context.
        """
        loss_sums: dict[str, Any] = defaultdict(float)
        waited = 0.0
        flops = 0.0
        # Ranks that split a sequence each give the whole loss, and gradients are summed over all ranks.
        weight = 1 / (self.recipe.batch * self.layout.sequence)
        self.sharding.before_step(self.optimizer.done)
        for load in self.local_batch.loads:
            first = load[0].start
            with loading():
                asked_at = time.perf_counter()
                samples = self.samples.take(load[-1].stop - first)
                waited += time.perf_counter() - asked_at
            flops += self.encoder.flops(samples) / self.layout.sequence
            encoded = self.encoder.encode(samples)
            for micro_batch in load:
                self.sharding.before_micro_batch(last=micro_batch == self.local_batch.micro_batches[-1])
                losses = self.objective.loss(encoded[micro_batch.start - first : micro_batch.stop - first])
                (losses["loss"].sum() * weight).backward()
                for name, values in losses.items():
                    loss_sums[name] += values.detach().sum() * weight
            del encoded  # before the next load takes its memory
        self.sharding.after_micro_batches()
        gradient_norm = self.optimizer.step(loss_sums["loss"])
        self.sharding.after_step()
        return StepWork(loss_sums, gradient_norm, flops, waited)

    def step(self) -> dict[str, float]:
        """Take one optimizer step, and return its metrics over all ranks.

        After `UnreadableSample` the weights are those of the step before, and only saving is left to do.
        """
        started = time.perf_counter()
        lr = self.optimizer.lr
        losses, gradient_norm, flops, waited = self.work(unreadable.agreeing)
        busy = waited + _STEP_PER_FORWARD_TIME * self._forward_time.read()

        # One collective carries all figures. Each of the lists that result has a value for every rank.
        on_host = torch.tensor([flops, waited, busy, devices.peak_memory(self.device)])
        figures = torch.cat([torch.stack(list(losses.values())), devices.upload(on_host, self.device)])
        *loss_parts, all_flops, waits, busy_times, peaks = _gathered(figures).T.tolist()
        mean_losses = {name: sum(parts) for name, parts in zip(losses, loss_parts, strict=True)}
        seconds = time.perf_counter() - started
        return {
            "step": self.optimizer.done,
            **mean_losses,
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
        """Return the loss and the action error on the source's held-out data, if it has any."""
        count = self.recipe.held_out_windows
        threads = thread_count(self.recipe)
        data = getattr(self.source, "held_out", ())
        with self.groups.long_timeout():  # a rank may have to compile the VAE for another number of clips
            metrics = held_out.measure(self.policy, data, count, self.layout, self.device, threads)
        self._forward_time.read()  # this resets it, so that the next step is not charged for the scoring
        return metrics


def _gathered(values: Tensor) -> Tensor:
    """Gather every rank's [values] into [ranks, values]."""
    gathered = values.new_empty(dist.get_world_size() * len(values))
    torch_compat.all_gather_single(gathered, values)
    return gathered.view(-1, len(values))
