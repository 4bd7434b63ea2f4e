"""This module holds AdamW, with gradient clipping, a schedule and a moving average of the weights."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from embodia.platform import torch_compat
from embodia.platform.tensors import TensorFiles, local, local_rows
from embodia.training.recipe import OptimizerSettings

_EMA_POWER = 7.937
_CLIP_EPSILON = 1e-6  # as in torch's `clip_grad_norm_`
_MOMENTS = ("exp_avg", "exp_avg_sq")


def lr_factor(settings: OptimizerSettings, done: int, steps: int) -> float:
    """Return the share of the peak learning rate for the step that follows `done` of a run's `steps`.

    It rises linearly from 0 during the warm-up, and then falls linearly to 0.
    """
    if done < settings.warmup_steps:
        return done / settings.warmup_steps
    end = settings.decay_steps or steps
    return max(end - done, 0) / max(end - settings.warmup_steps, 1)


def ema_decay(done: int) -> float:
    """Return the share of the moving average that is kept in the step that follows `done` steps."""
    return (1 - 1 / (done + 1)) ** _EMA_POWER


class Optimizer:
    """The optimizer updates this rank's rows of each parameter.

    It works on plain tensors, which spares DTensor's dispatch, and leaves out a rank's empty shards.
    `state` holds those rows by kind ("weights", Adam's two moments, and any "ema") and then by name.
    """

    def __init__(
        self,
        groups: Sequence[tuple[float, Mapping[str, nn.Parameter]]],
        settings: OptimizerSettings,
        steps: int,
        replicas: int = 1,
    ) -> None:
        """Take parameters in `groups` that each have a learning-rate factor, for a run of `steps`."""
        self.settings = settings
        self.steps = steps
        self.replicas = replicas
        self.done = 0  # steps, with those that were skipped
        self.parameters = {name: parameter for _, group in groups for name, parameter in group.items()}
        weights = {name: local(parameter) for name, parameter in self.parameters.items()}
        self.state = {"weights": weights}
        for kind in _MOMENTS:
            self.state[kind] = {name: torch.zeros_like(rows) for name, rows in weights.items()}
        if settings.ema:
            self.state["ema"] = {name: rows.clone() for name, rows in weights.items()}

        self._local_names = [name for name, rows in weights.items() if len(rows)]
        self._device = next(iter(weights.values())).device
        adam_groups = []
        for factor, group in groups:
            local_weights = [weights[name] for name in group if len(weights[name])]
            adam_groups.append({"params": local_weights, "factor": factor})
        self._adam = torch.optim.AdamW(
            adam_groups,
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self._bind_state()

    def _bind_state(self) -> None:
        """Make torch's AdamW work on the moments in `state`, and count on from `done`."""
        for name in self._local_names:
            moments = {kind: self.state[kind][name] for kind in _MOMENTS}
            step = torch.full((), float(self.done), device=self._device)
            self._adam.state[self.state["weights"][name]] = moments | {"step": step}

    @property
    def lr(self) -> float:
        """The learning rate of the next step, before a group's factor."""
        return self.settings.lr * lr_factor(self.settings, self.done, self.steps)

    @torch.no_grad()
    def step(self, loss: Tensor | float = 0) -> Tensor:
        """Update the weights, clear the gradients, and return their global norm before clipping.

        If that is not finite, or some rank's `loss` is not, the norm is NaN and the weights stay as they are.
        """
        weights = [self.state["weights"][name] for name in self._local_names]
        gradients = []
        for name, rows in zip(self._local_names, weights, strict=True):
            gradient = self.parameters[name].grad
            rows.grad = torch.zeros_like(rows) if gradient is None else local(gradient)
            gradients.append(rows.grad)
        norm = self._global_norm(gradients, loss)
        self._step_adam(weights, norm)
        if self.settings.ema and weights:
            averages = [self.state["ema"][name] for name in self._local_names]
            torch_compat.foreach_lerp_(averages, weights, 1 - ema_decay(self.done))
        for tensor in (*weights, *self.parameters.values()):
            tensor.grad = None
        self.done += 1
        return norm

    def _global_norm(self, gradients: list[Tensor], loss: Tensor | float) -> Tensor:
        squared = nn.utils.get_total_norm(gradients, foreach=True).to(self._device).square()
        squared = squared + 0 * loss  # a loss that is not finite makes this NaN, and so reaches every rank
        dist.all_reduce(squared)
        return (squared / self.replicas).sqrt()

    def _step_adam(self, weights: list[Tensor], norm: Tensor) -> None:
        """Take a clipped step, or none if `norm` is not finite. The host does not wait to learn which."""
        skipped = (~norm.isfinite()).float()
        # The fused kernel divides by `grad_scale` as it goes, so clipping costs no kernel of its own.
        divisor = ((norm + _CLIP_EPSILON) / self.settings.clip_norm).clamp(min=1)
        vars(self._adam).update(grad_scale=divisor, found_inf=skipped)
        for group in self._adam.param_groups:
            group["lr"] = self.lr * group["factor"]
        self._adam.step()
        if weights:
            # Adam is made to count a skipped step too, so that `done` alone restores its counters.
            counters = [self._adam.state[rows]["step"] for rows in weights]
            torch_compat.foreach_add_(counters, [skipped] * len(weights))

    @torch.no_grad()
    def restore(self, files: TensorFiles, done: int) -> None:
        """Read this rank's rows of the state after `done` steps, from the files of any number of ranks."""
        for kind, tensors in self.state.items():
            for name in self._local_names:
                tensors[name].copy_(files.read(f"{kind}/{name}", local_rows(self.parameters[name])))
        self.done = done
        self._bind_state()
