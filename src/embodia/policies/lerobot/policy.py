"""A LeRobot policy behind the policy protocol."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from embodia.datasets.episode import ACTION
from embodia.datasets.windows import Window, Windows
from embodia.embodiment import Situation
from embodia.policies import PolicySpec, Unit
from embodia.policies.augment import Augmentation
from embodia.policies.lerobot import library, noise, sharding
from embodia.policies.lerobot.config import LeRobotConfig
from embodia.policies.lerobot.transform import Sample, Transform, TransformConfig, batch_of


class LeRobotPolicy:
    def __init__(self, settings: LeRobotConfig, spec: PolicySpec, dtype: torch.dtype) -> None:
        [robot] = spec.robots
        self.settings, self.base, self.dtype = settings, spec.base, dtype
        self.config = library.configure(settings.name, settings.config)
        self.convention = TransformConfig(**robot.convention)
        self.transform = Transform(self.config, robot.embodiment, self.convention.views)
        self.window = self.transform.offsets.window
        self.device, self._trains = torch.device("cpu"), False

    @cached_property
    def model(self) -> Any:
        """Whole, on the CPU: LeRobot's constructors compute things that no file holds."""
        return library.load(self.config, self.base)

    @cached_property
    def processors(self) -> library.Processors:
        return library.load_processors(self.config, self.base.folder(), self.device)

    @cached_property
    def _unit(self) -> Unit:
        return sharding.unit_of(self.model.float())

    def units(self) -> list[Unit]:
        return [self._unit]

    def load_for_training(
        self,
        device: torch.device,
        data: Sequence[Windows],
        seed: int,
        compiled: bool,
        sequence: dist.ProcessGroup | None = None,
    ) -> None:
        """Sharding has taken this rank's rows to the device."""
        self.device, self.model.config.device, self._trains = device, device.type, True

    def load_for_acting(
        self, device: torch.device, trained: Path | None, compiled: bool, tasks: Sequence[str] = ()
    ) -> None:
        """It computes as it does in LeRobot, whatever the precision of its training."""
        self.model.to(device)
        self.device, self.model.config.device = device, device.type
        if trained:
            library.lay_over(self.model, trained)

    def parameter_groups(self) -> list[tuple[float, dict[str, nn.Parameter]]]:
        """A group with a rate of its own keeps its ratio to `optimizer_lr`."""
        wanted, usual = self.model.get_optim_params(), getattr(self.config, "optimizer_lr", None)
        factors = {
            parameter: group["lr"] / usual
            for group in wanted
            if usual and isinstance(group, dict) and "lr" in group
            for parameter in group["params"]
        }
        groups: dict[float, dict[str, nn.Parameter]] = {}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                groups.setdefault(factors.get(parameter, 1.0), {})[name] = parameter
        return list(groups.items())

    def prepare(self, robot: int, window: Window, rng: np.random.Generator) -> Sample:
        sample, augment = self.transform.of_window(window, int(rng.integers(2**63))), self.settings.augment
        drawn = Augmentation.draw(augment, len(sample.pictures), rng, compiled=False) if augment else None
        return replace(sample, augmentation=drawn)

    def encode(self, samples: Sequence[Sample]) -> list[Sample]:
        return [self.transform.on_device(sample, self.device) for sample in samples]

    def loss(self, encoded: Sequence[Sample]) -> dict[str, Tensor]:
        """Where LeRobot gives only a batch's mean, each sample gets that, which sums to the same."""
        batch = self._batch(encoded, training=torch.is_grad_enabled())
        by_sample = "reduction" in inspect.signature(self.model.forward).parameters
        loss, parts = self._run(lambda: self.model(batch, **({"reduction": "none"} if by_sample else {})))
        curves = {
            name: loss.new_full((), value)
            for name, value in (parts or {}).items()
            if name.endswith("_loss") and isinstance(value, float)
        }
        return {name: value.float().expand(len(encoded)) for name, value in ({"loss": loss} | curves).items()}

    def flops(self, samples: Sequence[Sample]) -> float:
        return len(samples) * self.convention.flops

    @torch.no_grad()
    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        samples = self.encode([self.transform.of_situation(situation) for situation in situations])
        batch = self._batch(samples, training=False)
        batch.pop(ACTION, None)
        self.model.reset()
        with noise.OwnNoise([sample.seed for sample in samples]):
            chunks = self._run(lambda: self.model.predict_action_chunk(batch))
        return self._commands(chunks)

    def through_adapter(self, robot: int, situation: Situation, actions: np.ndarray) -> np.ndarray:
        sample = self.transform.blank(situation.task, situation.history[-1].state, actions)
        rows = batch_of(self.encode([sample]), self.processors.before, self.device)[ACTION]
        return self._commands(rows[:, : len(self.transform.offsets.actions), : actions.shape[1]])[
            0, : len(actions)
        ]

    def _batch(self, samples: Sequence[Sample], training: bool) -> dict[str, Any]:
        noise.seed_all([sample.seed for sample in samples])
        sharding.set_training(self.model, training)
        for step in self.processors.before.steps:
            if hasattr(step, "training"):
                step.training = training
        return batch_of(samples, self.processors.before, self.device)

    def _run(self, call: Callable[[], Any]) -> Any:
        if not self._trains:
            return call()
        with (
            torch.compiler.set_stance("force_eager"),  # its blocks were not written to compile whole
            torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32),
        ):
            return self._unit.root(call)

    def _commands(self, chunks: Tensor) -> np.ndarray:
        executed = getattr(self.config, "n_action_steps", None)
        return self.processors.after(chunks.float())[:, :executed].float().numpy()
