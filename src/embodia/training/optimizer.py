"""AdamW with clipping, a schedule and a moving average, on this rank's rows of each parameter."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from embodia.platform.tensors import TensorFiles, local, local_rows
from embodia.training.recipe import OptimizerSettings

_EMA_POWER = 7.937


def lr_factor(settings: OptimizerSettings, done: int, steps: int) -> float:
    """For the step that follows `done` of a run's `steps`."""
    if done < settings.warmup_steps:
        return done / settings.warmup_steps
    end = settings.decay_steps or steps
    return max(end - done, 0) / max(end - settings.warmup_steps, 1)


def ema_decay(done: int) -> float:
    return (1 - 1 / (done + 1)) ** _EMA_POWER


class Optimizer:
    """It works on plain tensors, which spares DTensor's dispatch, and leaves out a rank's empty shards."""

    def __init__(
        self,
        groups: Sequence[tuple[float, Mapping[str, nn.Parameter]]],
        settings: OptimizerSettings,
        steps: int,
        replicas: int = 1,
    ) -> None:
        self.settings, self.steps, self.replicas, self.done = settings, steps, replicas, 0
        self.parameters = {name: parameter for _, group in groups for name, parameter in group.items()}
        weights = {name: local(parameter) for name, parameter in self.parameters.items()}
        self.state = {"weights": weights}
        for kind in ("exp_avg", "exp_avg_sq"):
            self.state[kind] = {name: torch.zeros_like(rows) for name, rows in weights.items()}
        if settings.ema:
            self.state["ema"] = {name: rows.clone() for name, rows in weights.items()}

        self._held = [name for name, rows in weights.items() if len(rows)]
        self._device = next(iter(weights.values())).device
        self._adam = torch.optim.AdamW(
            [
                {"params": [weights[n] for n in group if len(weights[n])], "factor": factor}
                for factor, group in groups
            ],
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self._bind_state()

    def _bind_state(self) -> None:
        for name in self._held:
            moments = {kind: self.state[kind][name] for kind in ("exp_avg", "exp_avg_sq")}
            step = torch.full((), float(self.done), device=self._device)
            self._adam.state[self.state["weights"][name]] = moments | {"step": step}

    @property
    def lr(self) -> float:
        return self.settings.lr * lr_factor(self.settings, self.done, self.steps)

    @torch.no_grad()
    def step(self, loss: Tensor | float = 0) -> Tensor:
        """Returns the gradient's norm before clipping.

        If it is not finite, or some rank's `loss` is not, the norm is NaN and the weights stay as they are.
        """
        weights, gradients = [self.state["weights"][name] for name in self._held], []
        for name, rows in zip(self._held, weights, strict=True):
            gradient = self.parameters[name].grad
            rows.grad = torch.zeros_like(rows) if gradient is None else local(gradient)
            gradients.append(rows.grad)
        squared = nn.utils.get_total_norm(gradients, foreach=True).to(self._device).square() + 0 * loss
        dist.all_reduce(squared)
        norm = (squared / self.replicas).sqrt()

        # The fused kernel divides by `grad_scale` as it goes, so clipping costs no pass of its own.
        skipped = (~norm.isfinite()).float()
        divisor = ((norm + 1e-6) / self.settings.clip_norm).clamp(min=1)
        vars(self._adam).update(grad_scale=divisor, found_inf=skipped)
        for group in self._adam.param_groups:
            group["lr"] = self.lr * group["factor"]
        self._adam.step()
        if weights:  # Adam counts a skipped step too, so that `done` alone restores its counters
            torch._foreach_add_(
                [self._adam.state[rows]["step"] for rows in weights], [skipped] * len(weights)
            )
        if self.settings.ema and weights:
            torch._foreach_lerp_(
                [self.state["ema"][name] for name in self._held], weights, 1 - ema_decay(self.done)
            )
        for tensor in (*weights, *self.parameters.values()):
            tensor.grad = None
        self.done += 1
        return norm

    @torch.no_grad()
    def restore(self, files: TensorFiles, done: int) -> None:
        """The files may come from any number of ranks."""
        for kind, tensors in self.state.items():
            for name in self._held:
                tensors[name].copy_(files.read(f"{kind}/{name}", local_rows(self.parameters[name])))
        self.done = done
        self._bind_state()
