"""This module implements the `Policy` protocol around one of LeRobot's policies and its processors."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from embodia.datasets.episode import ACTION
from embodia.datasets.windows import Window, Windows
from embodia.embodiment import Situation
from embodia.policies import PolicySpec, Unit
from embodia.policies.augment import Augmentation
from embodia.policies.lerobot import library, noise, real_time, sharding
from embodia.policies.lerobot.config import LeRobotConfig
from embodia.policies.lerobot.transform import Sample, Transform, TransformConfig, batch_of


class LeRobotPolicy:
    """This policy wraps a LeRobot model, which drives one robot. `Policy` describes its methods."""

    def __init__(self, settings: LeRobotConfig, spec: PolicySpec, dtype: torch.dtype) -> None:
        [robot] = spec.robots
        self.settings = settings
        self.base = spec.base
        self.dtype = dtype
        self.config = library.configure(settings.name, settings.config)  # LeRobot's own configuration
        self.transform_config = TransformConfig(**robot.convention)
        self.transform = Transform(self.config, robot.embodiment, self.transform_config.views)
        self.window = self.transform.offsets.window
        self.chunk_length = self.window.actions
        self.executed_length = getattr(self.config, "n_action_steps", None) or self.chunk_length
        self.device = torch.device("cpu")
        self._trains = False
        self._joins_chunks = False  # whether real-time chunking is on

    @cached_property
    def model(self) -> Any:
        """LeRobot's model, built whole on the CPU, because constructors compute what no file holds."""
        return library.load(self.config, self.base)

    @cached_property
    def processors(self) -> library.Processors:
        """LeRobot's processors, for the device that the policy is on when they are first used."""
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
        """Note the device. Nothing is left to load, because sharding has taken this rank's rows there."""
        self._set_device(device)
        self._trains = True

    def load_for_acting(
        self, device: torch.device, trained: Path | None, compiled: bool, tasks: Sequence[str] = ()
    ) -> None:
        """Load the model to compute as it does in LeRobot, whatever the precision of its training."""
        self.model.to(device)
        self._set_device(device)
        if trained:
            library.load_trained_tensors(self.model, trained)
        self._joins_chunks = real_time.switch_on(self.model, self.settings.real_time_chunking)

    def _set_device(self, device: torch.device) -> None:
        self.device = device
        self.model.config.device = device.type

    def parameter_groups(self) -> list[tuple[float, dict[str, nn.Parameter]]]:
        factors = self._learning_rate_factors()
        groups: dict[float, dict[str, nn.Parameter]] = {}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                groups.setdefault(factors.get(parameter, 1.0), {})[name] = parameter
        return list(groups.items())

    def _learning_rate_factors(self) -> dict[nn.Parameter, float]:
        """Return the ratio to `optimizer_lr` of each parameter that LeRobot gives a rate of its own."""
        base_rate = getattr(self.config, "optimizer_lr", None)
        factors = {}
        for group in self.model.get_optim_params():
            if base_rate and isinstance(group, dict) and "lr" in group:
                for parameter in group["params"]:
                    factors[parameter] = group["lr"] / base_rate
        return factors

    def prepare(self, robot: int, window: Window, rng: np.random.Generator) -> Sample:
        sample = self.transform.of_window(window, noise.draw_seed(rng))
        if not self.settings.augment:
            return sample
        augmentation = Augmentation.draw(self.settings.augment, len(sample.pictures), rng, compiled=False)
        return replace(sample, augmentation=augmentation)

    def encode(self, samples: Sequence[Sample]) -> list[Sample]:
        return [self.transform.on_device(sample, self.device) for sample in samples]

    def loss(self, encoded: Sequence[Sample]) -> dict[str, Tensor]:
        """Return each sample's loss. If LeRobot gives only the mean, each gets that, which sums the same."""
        batch = self._batch(encoded, training=torch.is_grad_enabled())
        gives_each_sample = "reduction" in inspect.signature(self.model.forward).parameters
        options = {"reduction": "none"} if gives_each_sample else {}
        loss, metrics = self._run(lambda: self.model(batch, **options))
        losses = {"loss": loss}
        for name, value in (metrics or {}).items():
            if name.endswith("_loss") and isinstance(value, float):
                losses[name] = loss.new_full((), value)
        return {name: value.float().expand(len(encoded)) for name, value in losses.items()}

    def flops(self, samples: Sequence[Sample]) -> float:
        return len(samples) * self.transform_config.flops

    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        return self._predict(situations)[:, : self.executed_length]

    def predict_chunks(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        # Diffusion Policy and GR00T cut their chunks themselves.
        with mock.patch.object(self.model.config, "n_action_steps", self.chunk_length, create=True):
            return self._predict(situations)[:, : self.chunk_length]

    @torch.no_grad()
    def _predict(self, situations: Sequence[Situation]) -> np.ndarray:
        options = [self._chunking_options(situation) for situation in situations]
        if not any(options):
            return self._predict_batch(situations, {})
        # LeRobot takes one delay and one overlap for a whole batch.
        chunks = [self._predict_batch([one], given) for one, given in zip(situations, options, strict=True)]
        return np.concatenate(chunks)

    def _chunking_options(self, situation: Situation) -> dict[str, Any]:
        """Return the arguments of LeRobot's real-time chunking, or none if it does not apply."""
        previous = situation.previous_actions
        if not self._joins_chunks or previous is None or not len(previous):
            return {}
        normalised = self._normalised(situation, previous)[:, : len(previous)]
        return real_time.arguments(self.model, normalised, situation.delay)

    def _predict_batch(self, situations: Sequence[Situation], options: dict[str, Any]) -> np.ndarray:
        samples = self.encode([self.transform.of_situation(situation) for situation in situations])
        return self._commands(self._sample(samples, partial(self.model.predict_action_chunk, **options)))

    def _sample(self, samples: Sequence[Sample], predict: Callable[[dict[str, Any]], Tensor]) -> Tensor:
        """Return the normalised chunks that `predict` gives for a batch, each from its sample's own noise."""
        batch = self._batch(samples, training=False)
        batch.pop(ACTION, None)
        self.model.reset()
        with noise.PerSampleNoise([sample.seed for sample in samples]):
            return self._run(lambda: predict(batch))

    def through_adapter(self, robot: int, situation: Situation, actions: np.ndarray) -> np.ndarray:
        commands = self._commands(self._normalised(situation, actions))
        return commands[0, : min(self.executed_length, len(actions))]

    def _normalised(self, situation: Situation, actions: np.ndarray) -> Tensor:
        """Preprocess actions as in training, into [1, chunk, action_dim]. The last one fills the chunk."""
        sample = self.transform.blank(situation.task, situation.history[-1].state, actions)
        batch = batch_of(self.encode([sample]), self.processors.before, self.device)
        chunk_length = len(self.transform.offsets.actions)
        return batch[ACTION][:, :chunk_length, : actions.shape[1]]  # a processor may have padded them

    def _batch(self, samples: Sequence[Sample], training: bool) -> dict[str, Any]:
        """Seed LeRobot, set the model and the processors to train or not, and preprocess the samples."""
        noise.seed_global_generators([sample.seed for sample in samples])
        sharding.set_training(self.model, training)
        for step in self.processors.before.steps:
            if hasattr(step, "training"):
                step.training = training
        return batch_of(samples, self.processors.before, self.device)

    def _run(self, call: Callable[[], Any]) -> Any:
        """Call a function that uses the model. While training, that needs gathered weights and autocast."""
        if not self._trains:
            return call()
        with (
            torch.compiler.set_stance("force_eager"),  # LeRobot's blocks were not written to compile whole
            torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32),
        ):
            return self._unit.root(call)

    def _commands(self, chunks: Tensor) -> np.ndarray:
        """Turn the model's [samples, chunk, action_dim] into actions in the robot's units."""
        return self.processors.after(chunks.float()).float().numpy()
