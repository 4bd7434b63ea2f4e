"""This module implements the `Policy` protocol for Cosmos3.

A training sample goes through `prepare` on the host, `encode` in the frozen VAE and reasoner, and `loss` in
the generator. To act, the policy denoises a chunk of actions, with or without the future video.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from embodia.datasets.windows import Window, Windows
from embodia.embodiment import Situation
from embodia.platform import devices, torch_compat
from embodia.platform.graphs import Graphs
from embodia.platform.tensors import fill
from embodia.policies import PolicySpec, Unit
from embodia.policies.augment import Augmentation
from embodia.policies.base_model import FinetunedWeights
from embodia.policies.chunks import padded
from embodia.policies.cosmos3 import cost
from embodia.policies.cosmos3.acting import acting_sample
from embodia.policies.cosmos3.caches import Caches
from embodia.policies.cosmos3.config import Cosmos3Config
from embodia.policies.cosmos3.encoding import SampleEncoder
from embodia.policies.cosmos3.latents import LatentCache
from embodia.policies.cosmos3.model import flow
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.generator import ACTION_HEADS, Generator
from embodia.policies.cosmos3.model.layers import store_by_columns
from embodia.policies.cosmos3.model.layout import Clips
from embodia.policies.cosmos3.model.reasoner import Prompt, Reasoner
from embodia.policies.cosmos3.model.vae import VideoEncoder, load_autoencoder
from embodia.policies.cosmos3.model.weights import Weights, fill_when_used, initial_value
from embodia.policies.cosmos3.prompt_reader import PromptReader, prompts_to_keep
from embodia.policies.cosmos3.transforms.prompt import Tokenizer
from embodia.policies.cosmos3.transforms.samples import Sample, acting_prompt, stack, training_sample
from embodia.policies.cosmos3.transforms.transform import Transform

_SHARE_FOR_WEIGHTS = 0.8  # of a device's free memory, when acting


class Cosmos3Policy:
    """This policy joins the VAE, the reasoner and the generator. `Policy` describes its methods.

    The networks stay on the meta device until `load_for_training` or `load_for_acting` is called.
    """

    def __init__(self, settings: Cosmos3Config, spec: PolicySpec, dtype: torch.dtype) -> None:
        self.settings = settings
        self.spec = spec
        self.dtype = dtype
        self.window = settings.window
        self.chunk_length = settings.chunk
        self.executed_length = settings.execute or settings.chunk
        self.folder = spec.base.folder()
        self.arch = Architecture.read(self.folder)
        self.tokenizer = Tokenizer(self.folder)
        self.transforms = [Transform(robot, settings.chunk) for robot in spec.robots]
        self.device = torch.device("meta")
        self._caches = Caches()
        self._graphs = Graphs(enabled=False)
        self._compiled = False
        self._trains = False
        self._takes_short_cuts = False
        with self.device:
            self.prompts = PromptReader(Reasoner(self.arch).to(dtype))
            self.generator = Generator(self.arch, settings.lora_rank)
        for name, parameter in self.generator.named_parameters():
            if not parameter.requires_grad and not name.startswith("time_embedder."):
                parameter.data = parameter.data.to(dtype)  # only what trains needs fp32 master weights

    @property
    def latent_cache(self) -> LatentCache | None:
        """The cache of latents, if this run uses one."""
        return self._caches.latents

    def units(self) -> list[Unit]:
        generator = self.generator
        reasoner = self.prompts.reasoner
        units = [
            Unit(generator, list(generator.layers), trains=True, in_full_precision=[generator.time_embedder])
        ]
        if reasoner is not None:
            units.append(Unit(reasoner, list(reasoner.layers), trains=False))
        return units

    def parameter_groups(self) -> list[tuple[float, dict[str, nn.Parameter]]]:
        trained = {name: p for name, p in self.generator.named_parameters() if p.requires_grad}
        heads = {name: p for name, p in trained.items() if name.startswith(ACTION_HEADS)}
        body = {name: p for name, p in trained.items() if name not in heads}
        return [(1.0, body), (self.settings.action_lr_factor, heads)]

    def load_for_training(
        self,
        device: torch.device,
        data: Sequence[Windows],
        seed: int,
        compiled: bool,
        sequence: dist.ProcessGroup | None = None,
    ) -> None:
        self._load_frozen(device)
        self.generator.split_sequences(sequence)
        sources = [(self._transform_of(windows), windows) for windows in data]
        texts = prompts_to_keep(self.settings, self.arch, self.dtype, sources)
        if texts and data:  # this frees the reasoner, before the generator takes its memory
            self.prompts.keep_all(map(self.tokenizer.encode, texts))
        self._load_generator_for_training(seed)
        self._compiled = compiled
        self._trains = True

        self._encoder_flops = {
            transform: cost.encoder_flops(self.vae, transform) for transform in self.transforms
        }
        vae_identity = (self.spec.base.fingerprint, self.dtype)
        latent_cache = LatentCache(vae_identity, self.arch.latent_channel * self.dtype.itemsize)
        self._caches.open(self.settings, sources, latent_cache)
        if compiled and cost.repays_compiling(max(self._encoder_flops.values()), bool(self.latent_cache)):
            self.vae.compile(**torch_compat.compile_options())

    def _transform_of(self, windows: Windows) -> Transform:
        return self.transforms[self.spec.robot_for(windows.dataset.embodiment)]

    def _load_generator_for_training(self, seed: int) -> None:
        """Load the base model's generator. LoRA factors start anew, and action heads do if they are reset."""
        weights = Weights(self.folder, self.spec.base.overlays)

        def read(name: str, rows: slice) -> Tensor:
            if ".lora_" in name or (self.settings.reset_action_heads and name.startswith(ACTION_HEADS)):
                shape = self.generator.get_parameter(name).shape
                return initial_value(name, shape, self.arch.hidden_size, seed)[rows]
            return weights.read(name, rows)

        fill(self.generator, self.device, read)

    def load_for_acting(
        self, device: torch.device, trained: Path | None, compiled: bool, tasks: Sequence[str] = ()
    ) -> None:
        if self.device != device:
            self._build_generator_for_acting(device, compiled)
            weight_bytes = sum(p.nbytes for unit in self.units() for p in unit.root.parameters())
            both_halves_fit = weight_bytes < _SHARE_FOR_WEIGHTS * devices.free_memory(device)
            self._load_frozen(device, resident=both_halves_fit and not tasks)
            # Short cuts change the rounding, so eager joint sampling stays without them as the reference.
            self._takes_short_cuts = compiled or self.settings.samples_actions_only
            if self._takes_short_cuts:
                self.vae.speed_up_single_frames()
        texts = [acting_prompt(transform, task) for transform in self.transforms for task in tasks]
        self.prompts.remember(map(self.tokenizer.encode, ["", *texts]))  # guidance needs the empty prompt
        overlays = list(self.spec.base.overlays)
        if trained:
            overlays.append(FinetunedWeights.at(trained))
        fill(self.generator, device, Weights(self.folder, overlays).read)

    def _build_generator_for_acting(self, device: torch.device, compiled: bool) -> None:
        """Replace the generator by one without master weights, and without LoRA, which loading merges in."""
        with torch.device("meta"):
            self.generator = Generator(self.arch).to(self.dtype)
        self.generator.time_embedder.float()
        self.generator.layers.requires_grad_(False)  # real-time chunking needs only the input's gradient
        self._graphs = Graphs(enabled=compiled and devices.has_graphs(device))
        if device.type == "cpu" and self.dtype == torch.float32:
            store_by_columns(self.generator.layers)
        if compiled:
            for layer in self.generator.layers:
                layer.compile(**torch_compat.compile_options(fullgraph=True))

    def _load_frozen(self, device: torch.device, resident: bool = True) -> None:
        """Load the reasoner and the VAE. Unless it is `resident`, the reasoner loads one layer at a time."""
        reasoner = self.prompts.reasoner
        assert reasoner is not None
        weights = Weights(self.folder)
        self.device = device
        if resident:
            fill(reasoner, device, weights.read)
        else:
            fill_when_used(reasoner, device, weights.read)
        self.vae = VideoEncoder(load_autoencoder(self.folder)).to(device, self.dtype)

    def prepare(self, robot: int, window: Window, rng: np.random.Generator) -> Sample:
        transform = self.transforms[robot]
        sample = training_sample(transform, window, self.settings, self.arch, self.tokenizer, rng)
        cache_path = None
        if self.latent_cache:
            cache_path = self.latent_cache.path(transform, window)
            latents = self.latent_cache.get(cache_path)
            if latents is not None:
                return replace(sample, latents=latents)

        pictures = [self._caches.pictures(window, camera) for camera in transform.config.cameras]
        augmentation = None
        if self.settings.augment:
            augmentation = Augmentation.draw(self.settings.augment, len(pictures), rng, self._compiled)
        pictures = pictures or transform.blank(transform.chunk + 1)
        return replace(sample, pictures=pictures, augmentation=augmentation, cache_path=cache_path)

    @torch.no_grad()
    def encode(self, samples: Sequence[Sample]) -> list[Sample]:
        return self._with_latents_and_text(samples, self.prompts(sample.prompt for sample in samples))

    def _with_latents_and_text(
        self, samples: Sequence[Sample], text: Mapping[Prompt, Tensor]
    ) -> list[Sample]:
        """Give the samples their latents on the device, and their prompts' keys and values from `text`."""
        encoder = SampleEncoder(
            self.vae, self.transforms, self.arch.latent_channel, self.device, self.dtype, self.latent_cache
        )
        latents = encoder(samples, self.generator.sequence)
        return [
            replace(sample, latents=latents[index], text=text[sample.prompt], pictures=())
            for index, sample in enumerate(samples)
        ]

    def loss(self, encoded: Sequence[Sample]) -> dict[str, Tensor]:
        indices_by_shape: dict[tuple[Transform, int, bool], list[int]] = defaultdict(list)
        for index, sample in enumerate(encoded):
            indices_by_shape[sample.transform, len(sample.rows), sample.hides_future].append(index)
        groups = list(indices_by_shape.values())
        paths, sigmas = zip(
            *(stack([encoded[i] for i in group], self.device) for group in groups), strict=True
        )
        video_loss, action_loss = flow.losses(self.generator, paths, sigmas)

        ungroup = devices.upload(torch.from_numpy(np.argsort(np.concatenate(groups))), self.device)
        video_loss = video_loss[ungroup]
        action_loss = action_loss[ungroup]
        loss = flow.LOSS_WEIGHT * (video_loss + action_loss)
        return {"loss": loss, "video_loss": video_loss, "action_loss": action_loss}

    def flops(self, samples: Sequence[Sample]) -> float:
        lora = bool(self.settings.lora_rank)
        total = 0.0
        for sample in samples:
            tokens = cost.video_tokens(self.arch, sample.transform) + len(sample.rows)
            isolated = cost.present_tokens(self.arch, sample.transform) if sample.hides_future else 0
            total += cost.generator_flops(self.arch, tokens, len(sample.prompt), lora, isolated)
            if sample.latents is None:
                total += self._encoder_flops[sample.transform]
        if self.prompts.reasoner is not None:
            prompts = {sample.prompt for sample in samples}
            total += sum(cost.reasoner_flops(self.arch, len(prompt)) for prompt in prompts)
        return total

    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        return self.predict_chunks(robot, situations)[:, : self.executed_length]

    @torch.no_grad()
    def predict_chunks(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        transform = self.transforms[robot]
        samples = [self._acting_sample(transform, situation) for situation in situations]
        clips = self.denoise(samples, rows_only=self._takes_short_cuts)
        chunks = [
            transform.commands(rows, situation.history[-1].state)
            for rows, situation in zip(clips.rows.cpu().numpy(), situations, strict=True)
        ]
        return np.stack(chunks)

    def count_tokens(self, robot: int, task: str) -> int:
        transform = self.transforms[robot]
        without_words = self.tokenizer.count(acting_prompt(transform, "."))
        return self.tokenizer.count(acting_prompt(transform, task)) - without_words

    def _acting_sample(self, transform: Transform, situation: Situation) -> Sample:
        return acting_sample(transform, situation, self.settings, self.arch, self.tokenizer)

    @torch.no_grad()
    def denoise(
        self, samples: Sequence[Sample], rows_only: bool = False, takes_last_step: bool = True
    ) -> Clips:
        """Predict the frames and the rows that are not given, for samples of one embodiment."""
        settings = self.settings
        prompts = [sample.prompt for sample in samples]
        guided = settings.guidance != 1
        if guided:
            prompts.append(self.tokenizer.encode(""))
        # While training, the reasoner is sharded, and every rank must call it equally often.
        text = self.prompts(prompts) if self._trains else self.prompts.remember(prompts)
        path, _ = stack(self._with_latents_and_text(samples, text), self.device)
        empty_prompt = text[prompts[-1]] if guided else None
        return flow.sample(
            self.generator,
            path,
            settings.sampling_steps,
            settings.guidance,
            settings.guide_above,
            empty_prompt,
            self._graphs,
            rows_only,
            takes_last_step,
        )

    def through_adapter(self, robot: int, situation: Situation, actions: np.ndarray) -> np.ndarray:
        transform = self.transforms[robot]
        state = situation.history[-1].state
        rows, _ = transform.rows(state, padded(actions, transform.chunk), self.arch.action_dim)
        return transform.commands(rows, state)[: min(self.executed_length, len(actions))]
