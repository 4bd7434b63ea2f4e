"""This module implements the `Policy` protocol for GR00T N1.5."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from embodia.datasets.windows import Window, Windows
from embodia.embodiment import Situation
from embodia.policies import PolicySpec, Unit
from embodia.policies.groot import folders, pictures, sharding, workload
from embodia.policies.groot.config import GrootConfig
from embodia.policies.groot.convention import Convention
from embodia.policies.groot.model import Context, Network
from embodia.policies.groot.normalisation import normalise, restore
from embodia.policies.groot.prompt import Prompt
from embodia.policies.groot.weights import Weights
from embodia.policies.toolkit import captions
from embodia.policies.torch_toolkit import Augmentation, fill, upload

_SEED_LIMIT = 2**63


@dataclass(frozen=True)
class Sample:
    """A sample is one situation in the model's numbers. For training it also has the recorded actions."""

    pictures: Tensor  # uint8 [views, 3, side, side]
    tokens: Tensor  # [length]
    state: np.ndarray  # [1, max_state_dim]
    noise: np.ndarray  # [chunk, action_dim]
    actions: np.ndarray | None = None  # [chunk, action_dim]
    time: float = 0
    seed: int = 0  # of dropout
    features: Tensor | None = None  # [length, width], once a frozen backbone has run


class GrootPolicy:
    """This policy drives one robot with GR00T N1.5. `Policy` describes its methods."""

    def __init__(self, settings: GrootConfig, spec: PolicySpec, dtype: torch.dtype) -> None:
        self.settings = settings
        self.base = spec.base
        self.dtype = dtype
        self.convention = Convention.of(spec)
        self.inputs = self.convention.inputs
        self.sizes = self.convention.architecture.head
        self.window = settings.window
        self.chunk_length = settings.chunk
        self.executed_length = settings.execute or settings.chunk
        self.device = torch.device("meta")
        self.network = Network(self.convention.architecture)
        sharding.freeze(self.network, settings)
        for parameter in self.network.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)  # only what trains needs fp32 master weights
        self._units = sharding.units_of(self.network, settings)
        self._flops_by_length = cache(
            partial(workload.count_flops, self.network, self.convention.architecture, settings)
        )

    @cached_property
    def prompt(self) -> Prompt:
        """The tokenizer, with the chat around the task."""
        eagle = self.convention.eagle
        return Prompt(eagle.folder() if eagle else self.base.folder() / folders.EAGLE, self.convention)

    def units(self) -> list[Unit]:
        return self._units

    def parameter_groups(self) -> list[tuple[float, dict[str, nn.Parameter]]]:
        return [(1.0, {name: one for name, one in self.network.named_parameters() if one.requires_grad})]

    def load_for_training(
        self, device: torch.device, data: Sequence[Windows], seed: int, compiled: bool, sequence: Any = None
    ) -> None:
        self._load(device, self._weights(None))

    @torch.no_grad()
    def load_for_acting(
        self, device: torch.device, trained: Path | None, compiled: bool, tasks: Sequence[str] = ()
    ) -> None:
        weights = self._weights(trained)
        if self.device != device:
            self.network.to("meta", self.dtype)
            self._load(device, weights)
            return
        [(_, parameters)] = self.parameter_groups()
        for name, parameter in parameters.items():
            parameter.copy_(weights.read(name))

    def _weights(self, trained: Path | None) -> Weights:
        overlays = [overlay.folder() for overlay in self.base.overlays] + ([trained] if trained else [])
        return Weights(self.base.folder(), self.convention.layout, self.inputs.slot, overlays)

    def _load(self, device: torch.device, weights: Weights) -> None:
        _ = self.prompt  # so that a damaged tokenizer is met here, and not in a loader's thread
        for unit in self._units:
            unit.root.to_empty(device=device)
        fill(self.network, device, weights.read)
        self.network.backbone.compute_buffers(device)
        self.network.eval()
        self.device = device

    def count_tokens(self, robot: int, task: str) -> int:
        return len(self.prompt.task_tokens(task))

    def prepare(self, robot: int, window: Window, rng: np.random.Generator) -> Sample:
        wordings = captions(window.task)
        task = wordings[rng.integers(len(wordings))]
        views = [window.pictures(view.camera)[0] for view in self.inputs.views]
        augment = self.settings.augment
        augmentation = Augmentation.draw(augment, len(views), rng, compiled=False) if augment else None
        actions = window.actions.copy()
        for quantity in self.inputs.action:
            if not quantity.absolute:
                actions[window.real_steps.stop :, quantity.columns] = 0
        sizes = self.sizes
        return replace(
            self._sample(task, views, window.states[-1], rng, augmentation),
            actions=normalise(self.inputs.action, actions, sizes.action_dim),
            time=1 - rng.beta(sizes.noise_beta_alpha, sizes.noise_beta_beta) / sizes.noise_s,
            seed=int(rng.integers(_SEED_LIMIT)),
        )

    def _sample(
        self,
        task: str,
        views: Sequence[np.ndarray],
        state: np.ndarray,
        rng: np.random.Generator,
        augmentation: Augmentation | None = None,
    ) -> Sample:
        return Sample(
            pictures=pictures.squares(views, self.convention, augmentation),
            tokens=torch.tensor(self.prompt.tokens(task)),
            state=normalise(self.inputs.state, state[None], self.sizes.max_state_dim),
            noise=rng.standard_normal((self.chunk_length, self.sizes.action_dim), np.float32),
        )

    def encode(self, samples: Sequence[Sample]) -> list[Sample]:
        if self.settings.tunes_backbone:
            return list(samples)
        with torch.no_grad():
            features = self._run_backbone(samples)
        return [
            replace(sample, features=rows[: len(sample.tokens)])
            for sample, rows in zip(samples, features, strict=True)
        ]

    def loss(self, encoded: Sequence[Sample]) -> dict[str, Tensor]:
        """Return each sample's mean squared error over the robot's own columns."""
        head = self.network.action_head
        head.train(torch.is_grad_enabled())  # held-out data is scored without dropout
        head.model.train(head.training and self.settings.tune_diffusion_model)
        torch.manual_seed(sum(sample.seed for sample in encoded) % _SEED_LIMIT)
        actions, noise, times = (self._stacked(encoded, name) for name in ("actions", "noise", "time"))
        errors = self._run_head(encoded, lambda context: head.squared_errors(context, actions, noise, times))
        used = sum(quantity.normalised_size for quantity in self.inputs.action)
        return {"loss": errors[..., :used].mean(dim=(1, 2))}

    def flops(self, samples: Sequence[Sample]) -> float:
        return sum(self._flops_by_length(len(sample.pictures), len(sample.tokens)) for sample in samples)

    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        return self.predict_chunks(robot, situations)[:, : self.executed_length]

    @torch.no_grad()
    def predict_chunks(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        samples = []
        for situation in situations:
            present = situation.history[-1]
            views = [present.pictures[view.camera] for view in self.inputs.views]
            rng = np.random.default_rng([situation.seed, situation.step])
            samples.append(self._sample(captions(situation.task)[0], views, present.state, rng))
        head = self.network.action_head.eval()
        noise = self._stacked(samples, "noise")
        steps = self.settings.sampling_steps or self.sizes.num_inference_timesteps
        chunks = self._run_head(self.encode(samples), lambda context: head.sample(context, noise, steps))
        return np.stack([restore(self.inputs.action, chunk) for chunk in chunks.cpu().numpy()])

    def through_adapter(self, robot: int, situation: Situation, actions: np.ndarray) -> np.ndarray:
        normalised = normalise(self.inputs.action, actions[: self.executed_length], self.sizes.action_dim)
        return restore(self.inputs.action, normalised)

    def _stacked(self, samples: Sequence[Sample], field: str) -> Tensor:
        values = np.array([getattr(sample, field) for sample in samples], np.float32)
        return upload(torch.from_numpy(values), self.device)

    def _run_backbone(self, samples: Sequence[Sample]) -> Tensor:
        views = upload(torch.cat([sample.pictures for sample in samples]), self.device)
        tokens = pad_sequence([sample.tokens for sample in samples], batch_first=True)
        return self.network.backbone(views, upload(tokens, self.device))

    def _run_head(self, encoded: Sequence[Sample], method: Callable[[Context], Tensor]) -> Tensor:
        """Call a method of the action head within the trained unit, where a backbone that trains runs too."""
        lengths = torch.tensor([len(sample.tokens) for sample in encoded])
        is_real = upload(torch.arange(int(lengths.max())) < lengths[:, None], self.device)
        states = self._stacked(encoded, "state")

        def run() -> Tensor:
            known = [sample.features for sample in encoded if sample.features is not None]
            features = pad_sequence(known, batch_first=True) if known else self._run_backbone(encoded)
            return method(Context(features, is_real, states))

        return self._units[0].root(run)
