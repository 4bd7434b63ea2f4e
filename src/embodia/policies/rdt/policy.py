"""This module implements the `Policy` protocol for RDT."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from embodia.datasets.windows import Window, Windows
from embodia.embodiment import Situation
from embodia.policies import PolicySpec, Unit
from embodia.policies.rdt import cost, weights
from embodia.policies.rdt.architecture import SLOTS, Architecture
from embodia.policies.rdt.config import RdtConfig
from embodia.policies.rdt.diffusion import Diffusion
from embodia.policies.rdt.encoders import TEXT, VISION
from embodia.policies.rdt.model import Conditions, Rdt
from embodia.policies.rdt.robots import Adapter
from embodia.policies.rdt.text import TextFeatures
from embodia.policies.rdt.vision import Sight, VisionFeatures
from embodia.policies.toolkit import captions
from embodia.policies.torch_toolkit import Augmentation, compile_options, fill, upload


@dataclass(frozen=True)
class Sample:
    """A sample is one chunk to denoise. `Conditions` describes most of its fields, which lie on the host."""

    text: Tensor
    state: np.ndarray
    slot_mask: np.ndarray
    rate: float
    noise: np.ndarray  # [chunk, 128]
    sight: Sight | None  # `encode` replaces it with `pictures`, on the device
    pictures: Tensor | None = None
    # Only training has these two.
    actions: np.ndarray | None = None  # [chunk, 128]
    level: int = 0


class RdtPolicy:
    """This policy joins RDT's network and its two encoders. `Policy` describes its methods.

    The network stays on the meta device until `load_for_training` or `load_for_acting` is called.
    """

    def __init__(self, settings: RdtConfig, spec: PolicySpec, dtype: torch.dtype) -> None:
        self.settings = settings
        self.base = spec.base
        self.dtype = dtype
        self.window = settings.window
        self.chunk_length = settings.chunk
        self.executed_length = settings.execute or settings.chunk
        self.arch = Architecture.read(spec.base.folder(), spec.base.location)
        self.adapters = [Adapter(robot) for robot in spec.robots]
        self.diffusion = Diffusion(self.arch.noise_scheduler)
        self.device = torch.device("meta")
        self._trains = False
        with self.device:
            self.network = Rdt(self.arch)

    def units(self) -> list[Unit]:
        return [self.network.unit()]

    def parameter_groups(self) -> list[tuple[float, dict[str, nn.Parameter]]]:
        return [(1.0, dict(self.network.named_parameters()))]

    def load_for_training(
        self, device: torch.device, data: Sequence[Windows], seed: int, compiled: bool, sequence: Any = None
    ) -> None:
        self._trains = True
        tasks = [task for windows in data for task in windows.texts]
        self._load_encoders(device, ["", *(caption for task in tasks for caption in captions(task))])
        self._load_network(None)

    def load_for_acting(
        self, device: torch.device, trained: Path | None, compiled: bool, tasks: Sequence[str] = ()
    ) -> None:
        if self.device != device:
            self._load_encoders(device, [captions(task)[0] for task in tasks])
            unit = self.network.to(self.dtype).unit()
            for module in unit.in_full_precision:
                module.float()
            if compiled:
                for block in unit.blocks:
                    block.compile(**compile_options(fullgraph=True))
        self._load_network(trained)

    def _load_encoders(self, device: torch.device, instructions: Sequence[str]) -> None:
        """Encode the instructions while the device is still empty, and load the vision encoder."""
        source = TEXT.find(self.settings.text_encoder, self.base)
        self.text = TextFeatures(source, self.arch, device, self.dtype, self._trains)
        self.text.store(instructions)
        source = VISION.find(self.settings.vision_encoder, self.base)
        self.vision = VisionFeatures(source, self.arch, device, self.dtype)
        self.device = device

    def _load_network(self, trained: Path | None) -> None:
        tensors = weights.read(self.base, self.arch, trained)
        fill(self.network, self.device, lambda name, rows: tensors[name][rows])

    def prepare(self, robot: int, window: Window, rng: np.random.Generator) -> Sample:
        settings = self.settings
        adapter = self.adapters[robot]
        grid = self.arch.grid
        hides_text, hides_rate, hides_state, hides_mask = rng.random(4) < settings.condition_dropout

        wordings = captions(window.task)
        wording = wordings[rng.integers(len(wordings))]
        state = adapter.state.pack(window.states[-1])
        if settings.state_noise_db is not None:
            deviation = adapter.state_deviation * 10 ** (-settings.state_noise_db / 20)
            state += deviation * rng.standard_normal(SLOTS, np.float32)

        cameras = enumerate(adapter.convention.cameras)
        views = {
            place: self.vision.preprocessing.view(window.pictures(name)) for place, name in cameras if name
        }
        is_recorded = np.arange(1 - grid.history, 1) >= window.real_steps.start
        shown = is_recorded[:, None] & (
            rng.random((grid.history, grid.cameras)) >= settings.condition_dropout
        )
        augmentation = None
        if settings.augment:
            augmentation = Augmentation.draw(settings.augment, len(views), rng, compiled=False)
        return Sample(
            text=self.text("" if hides_text else wording),
            state=adapter.state_mean if hides_state else state,
            slot_mask=np.zeros_like(adapter.mask) if hides_mask else adapter.mask,
            rate=0 if hides_rate else adapter.rate,
            noise=rng.standard_normal((settings.chunk, SLOTS), np.float32),
            sight=Sight(views, shown, augmentation),
            actions=adapter.action.pack(window.actions),
            level=int(rng.integers(self.arch.noise_scheduler.num_train_timesteps)),
        )

    def encode(self, samples: Sequence[Sample]) -> list[Sample]:
        features = self.vision([sample.sight for sample in samples if sample.sight])
        return [
            replace(sample, sight=None, pictures=pictures)
            for sample, pictures in zip(samples, features, strict=True)
        ]

    def loss(self, encoded: Sequence[Sample]) -> dict[str, Tensor]:
        actions = self._batch([sample.actions for sample in encoded])
        noise = self._batch([sample.noise for sample in encoded])
        levels = upload(torch.tensor([sample.level for sample in encoded]), self.device)
        return {"loss": self.diffusion.loss(self.network, self._conditions(encoded), actions, noise, levels)}

    def _batch(self, values: Sequence[Any]) -> Tensor:
        """Stack one field of the samples on the device, in float32."""
        return upload(torch.from_numpy(np.array(values, np.float32)), self.device)

    def _conditions(self, encoded: Sequence[Sample]) -> Conditions:
        texts = [sample.text for sample in encoded]
        text = pad_sequence(texts, batch_first=True)
        is_token = torch.arange(text.shape[1]) < torch.tensor([len(one) for one in texts])[:, None]
        return Conditions(
            text=upload(text, self.device),
            text_mask=upload(is_token, self.device),
            pictures=torch.stack([sample.pictures for sample in encoded if sample.pictures is not None]),
            state=self._batch([sample.state for sample in encoded]),
            slot_mask=self._batch([sample.slot_mask for sample in encoded]),
            rate=self._batch([sample.rate for sample in encoded]),
        )

    def flops(self, samples: Sequence[Sample]) -> float:
        sights = [sample.sight for sample in samples if sample.sight]
        pictures = sum(int(sight.shown[:, list(sight.views)].sum()) for sight in sights)
        network = sum(cost.training_flops(self.arch, len(sample.text)) for sample in samples)
        return network + pictures * cost.vision_flops(self.vision.config)

    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        return self.predict_chunks(robot, situations)[:, : self.executed_length]

    def predict_chunks(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        adapter = self.adapters[robot]
        samples = self.encode([self._acting_sample(adapter, situation) for situation in situations])
        vectors = self.diffusion.sample(
            self.network,
            self._conditions(samples),
            self._batch([sample.noise for sample in samples]),
            self.settings.sampling_steps or self.arch.noise_scheduler.num_inference_timesteps,
            cached=not self._trains,  # a training plan has no room for every block's keys and values
        )
        return adapter.action.unpack(vectors.cpu().numpy())

    def _acting_sample(self, adapter: Adapter, situation: Situation) -> Sample:
        grid = self.arch.grid
        history = situation.history[-grid.history :]
        views = {
            place: self.vision.preprocessing.view([seen.pictures[name] for seen in history])
            for place, name in enumerate(adapter.convention.cameras)
            if name
        }
        # A history that is too short repeats its oldest observation, where RDT was trained on blanks.
        is_real = [
            age == 0 or (age <= situation.step and history[-1 - age] is not history[-age])
            for age in reversed(range(grid.history))
        ]
        rng = np.random.default_rng([situation.seed, situation.step])
        return Sample(
            text=self.text(captions(situation.task)[0]),
            state=adapter.state.pack(history[-1].state),
            slot_mask=adapter.mask,
            rate=adapter.rate,
            noise=rng.standard_normal((self.chunk_length, SLOTS), np.float32),
            sight=Sight(views, np.tile(np.array(is_real)[:, None], grid.cameras)),
        )

    def count_tokens(self, robot: int, task: str) -> int:
        return len(self.text.tokens(task))

    def through_adapter(self, robot: int, situation: Situation, actions: np.ndarray) -> np.ndarray:
        packing = self.adapters[robot].action
        return packing.unpack(packing.pack(actions[: self.executed_length]))
