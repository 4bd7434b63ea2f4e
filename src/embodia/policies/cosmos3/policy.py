"""Cosmos3 behind the policy protocol."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from embodia.datasets.windows import Window, Windows
from embodia.embodiment import Situation
from embodia.platform import devices, torch_compat
from embodia.policies import PolicySpec, Unit
from embodia.policies.augment import Augmentation
from embodia.policies.base_model import FinetunedWeights
from embodia.policies.cosmos3 import cost
from embodia.policies.cosmos3.caches import Caches
from embodia.policies.cosmos3.config import Cosmos3Config
from embodia.policies.cosmos3.latents import LatentCache
from embodia.policies.cosmos3.model import flow
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.generator import ACTION_HEADS, Clips, Generator
from embodia.policies.cosmos3.model.layers import store_by_columns
from embodia.policies.cosmos3.model.reasoner import Prompt, Reasoner
from embodia.policies.cosmos3.model.vae import VideoEncoder, load_autoencoder
from embodia.policies.cosmos3.model.weights import Weights, fill, fill_when_used, fresh
from embodia.policies.cosmos3.prompt_reader import PromptReader, prompts_to_keep
from embodia.policies.cosmos3.transforms import samples
from embodia.policies.cosmos3.transforms.canvas import tier_of
from embodia.policies.cosmos3.transforms.prompt import Tokenizer, captions
from embodia.policies.cosmos3.transforms.samples import Sample
from embodia.policies.cosmos3.transforms.transform import Transform

_SHARE_FOR_WEIGHTS = 0.8  # of a device's memory, when acting


class Cosmos3Policy:
    def __init__(self, settings: Cosmos3Config, spec: PolicySpec, dtype: torch.dtype) -> None:
        self.settings, self.spec, self.dtype, self.window = settings, spec, dtype, settings.window
        self.folder = spec.base.folder()
        self.arch = Architecture.read(self.folder)
        self.tokenizer = Tokenizer(self.folder)
        self.transforms = [Transform(robot, settings.chunk) for robot in spec.robots]
        self._caches = Caches()
        self.device, self._compiled, self._trains = torch.device("meta"), False, False
        with self.device:
            self.prompts = PromptReader(Reasoner(self.arch).to(dtype))
            self.generator = Generator(self.arch, settings.lora_rank)
        for name, parameter in self.generator.named_parameters():
            if not parameter.requires_grad and not name.startswith("time_embedder."):
                parameter.data = parameter.data.to(dtype)  # only what trains needs fp32 master weights

    @property
    def latent_cache(self) -> LatentCache | None:
        return self._caches.latents

    def units(self) -> list[Unit]:
        generator, reasoner = self.generator, self.prompts.reasoner
        trained = Unit(
            generator, list(generator.layers), trains=True, in_full_precision=[generator.time_embedder]
        )
        return (
            [trained] if reasoner is None else [trained, Unit(reasoner, list(reasoner.layers), trains=False)]
        )

    def parameter_groups(self) -> list[tuple[float, dict[str, nn.Parameter]]]:
        trained = {name: p for name, p in self.generator.named_parameters() if p.requires_grad}
        heads = {name: trained.pop(name) for name in list(trained) if name.startswith(ACTION_HEADS)}
        return [(1.0, trained), (self.settings.action_lr_factor, heads)]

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
        adapted = [(self._transform(windows), windows) for windows in data]
        if texts := prompts_to_keep(self.settings, self.arch, self.dtype, adapted):
            self.prompts.keep_all(map(self.tokenizer.encode, texts))  # before the generator takes its memory
        weights = Weights(self.folder, self.spec.base.overlays)

        def read(name: str, rows: slice) -> Tensor:
            if ".lora_" in name or (self.settings.reset_action_heads and name.startswith(ACTION_HEADS)):
                shape = self.generator.get_parameter(name).shape
                return fresh(name, shape, self.arch.hidden_size, seed)[rows]
            return weights.read(name, rows)

        fill(self.generator, device, read)
        self._compiled, self._trains = compiled, True
        self._encoder_flops = {
            transform: cost.encoder_flops(self.vae, transform) for transform in self.transforms
        }
        encoder = (self.spec.base.fingerprint, self.dtype)
        self._caches.open(
            self.settings, adapted, LatentCache(encoder, self.arch.latent_channel * self.dtype.itemsize)
        )
        if compiled and cost.repays_compiling(max(self._encoder_flops.values()), bool(self.latent_cache)):
            self.vae.compile(**torch_compat.compile_options())

    def load_for_acting(
        self, device: torch.device, trained: Path | None, compiled: bool, tasks: Sequence[str] = ()
    ) -> None:
        if self.device != device:
            with torch.device("meta"):
                self.generator = Generator(self.arch).to(self.dtype)  # reading merges any LoRA
            self.generator.time_embedder.float()
            if device.type == "cpu" and self.dtype == torch.float32:
                store_by_columns(self.generator.layers)
            for layer in self.generator.layers if compiled else ():
                layer.compile(**torch_compat.compile_options(fullgraph=True))
            both_halves = sum(p.nbytes for unit in self.units() for p in unit.root.parameters())
            both_fit = both_halves < _SHARE_FOR_WEIGHTS * devices.free_memory(device)
            self._load_frozen(device, resident=both_fit and not tasks)
        texts = [
            "",
            *(samples.acting_prompt(transform, task) for transform in self.transforms for task in tasks),
        ]
        self.prompts.remember(map(self.tokenizer.encode, texts))
        overlays = [*self.spec.base.overlays, *([FinetunedWeights.at(trained)] if trained else [])]
        fill(self.generator, device, Weights(self.folder, overlays).read)

    def _load_frozen(self, device: torch.device, resident: bool = True) -> None:
        reasoner, read, self.device = self.prompts.reasoner, Weights(self.folder).read, device
        assert reasoner is not None
        if resident:
            fill(reasoner, device, read)
        else:
            fill_when_used(reasoner, device, read)
        self.vae = VideoEncoder(load_autoencoder(self.folder)).to(device, self.dtype)

    def _transform(self, windows: Windows) -> Transform:
        return self.transforms[self.spec.robot_for(windows.dataset.embodiment)]

    def prepare(self, robot: int, window: Window, rng: np.random.Generator) -> Sample:
        transform, settings = self.transforms[robot], self.settings
        modes, ends = list(settings.modes), np.cumsum(list(settings.modes.values()))
        mode = modes[np.searchsorted(ends, rng.random() * ends[-1])]
        clean_frames, row_count, clean_rows = samples.conditioning(mode, transform, rng)
        rows, idle = transform.rows(window.states[-1], window.actions, self.arch.action_dim)
        wordings = captions(window.task)
        caption = "" if rng.random() < settings.prompt_dropout else wordings[rng.integers(len(wordings))]
        prompt = self.tokenizer.encode(samples.prompt_text(transform, mode, caption, idle))
        noise = samples.draw_noise(transform, self.arch.latent_channel, rows[:row_count], rng)
        sigma = flow.draw_sigma(rng, tier_of(transform.canvas.size).noise_shift)
        sample = Sample(transform, prompt, rows[:row_count], clean_frames, clean_rows, *noise, sigma)

        cache = self.latent_cache
        path = cache.path(transform, window) if cache else None
        if cache and path and (latents := cache.get(path)) is not None:
            return replace(sample, latents=latents)
        pictures = [self._caches.pictures(window, camera) for camera in transform.convention.cameras]
        if settings.augment:
            drawn = Augmentation.draw(settings.augment, len(pictures), rng, self._compiled)
            sample = replace(sample, augmentation=drawn)
        return replace(sample, pictures=pictures or transform.blank(transform.chunk + 1), cache_path=path)

    @torch.no_grad()
    def encode(self, samples: Sequence[Sample]) -> list[Sample]:
        return self._encoded(samples, self.prompts(sample.prompt for sample in samples))

    def _encoded(self, samples: Sequence[Sample], text: Mapping[Prompt, Tensor]) -> list[Sample]:
        group = self.generator.sequence  # its ranks have the same samples, and take turns to encode them
        turn, ranks = (group.rank(), group.size()) if group else (0, 1)
        mine = dict(list(enumerate(samples))[turn::ranks])
        latents = {
            i: devices.upload(s.latents, self.device) for i, s in mine.items() if s.latents is not None
        }
        for transform in self.transforms:
            todo = [i for i, sample in mine.items() if sample.transform is transform and i not in latents]
            for some in batched(todo, transform.clips_per_pass):
                latents.update(
                    zip(some, self._encode_pictures(transform, [samples[i] for i in some]), strict=True)
                )
        for i, sample in enumerate(samples if group else ()):
            shape = (self.arch.latent_channel, *sample.transform.latent_shape)
            blank = torch.empty(shape, device=self.device, dtype=self.dtype)
            latents[i] = blank.copy_(latents[i]) if i in mine else blank
            dist.broadcast(latents[i], group=group, group_src=i % ranks)
        return [
            replace(s, latents=latents[i], text=text[s.prompt], pictures=()) for i, s in enumerate(samples)
        ]

    def _encode_pictures(self, transform: Transform, samples: Sequence[Sample]) -> Tensor:
        canvases = [
            transform.draw([devices.upload(p, self.device) for p in s.pictures], s.augmentation)
            for s in samples
        ]
        latents = self.encode_canvases(transform, torch.stack(canvases))
        for sample, its_latents in zip(samples, latents, strict=True):
            if self.latent_cache and sample.cache_path:
                self.latent_cache.put(sample.cache_path, its_latents)
        return latents

    def encode_canvases(self, transform: Transform, canvases: Tensor) -> Tensor:
        latents = transform.crop(self.vae(canvases))
        # When acting there is only the present frame. The rest start as noise.
        return F.pad(latents, (0, 0, 0, 0, 0, transform.latent_shape[0] - latents.shape[2]))

    def loss(self, encoded: Sequence[Sample]) -> dict[str, Tensor]:
        shapes: dict[tuple[Transform, int], list[int]] = defaultdict(list)
        for i, sample in enumerate(encoded):
            shapes[sample.transform, len(sample.rows)].append(i)
        groups = [samples.stack([encoded[i] for i in members], self.device) for members in shapes.values()]
        video, action = flow.losses(
            self.generator, [group for group, _ in groups], [sigma for _, sigma in groups]
        )
        order = devices.upload(
            torch.from_numpy(np.argsort(np.concatenate(list(shapes.values())))), self.device
        )
        video, action = video[order], action[order]
        return {"loss": flow.LOSS_WEIGHT * (video + action), "video_loss": video, "action_loss": action}

    def flops(self, samples: Sequence[Sample]) -> float:
        lora, total = bool(self.settings.lora_rank), 0.0
        for sample in samples:
            tokens = cost.tokens(self.arch, sample.transform) - sample.transform.row_count + len(sample.rows)
            total += cost.generator_flops(self.arch, tokens, len(sample.prompt), lora)
            total += self._encoder_flops[sample.transform] if sample.latents is None else 0
        read = {sample.prompt for sample in samples} if self.prompts.reasoner is not None else set()
        return total + sum(cost.reasoner_flops(self.arch, len(prompt)) for prompt in read)

    @torch.no_grad()
    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        transform, execute = self.transforms[robot], self.settings.execute
        clips = self.denoise([self._question(transform, situation) for situation in situations])
        chunks = zip(clips.rows.cpu().numpy(), situations, strict=True)
        return np.stack([transform.commands(rows, s.history[-1].state)[:execute] for rows, s in chunks])

    @torch.no_grad()
    def denoise(self, asked: Sequence[Sample]) -> Clips:
        """Fills in the frames and rows that samples of one embodiment leave open."""
        settings = self.settings
        unprompted = [self.tokenizer.encode("")] if settings.guidance != 1 else []
        wanted = [sample.prompt for sample in asked] + unprompted
        # While training, the reasoner is sharded, and every rank must make the same passes.
        text = self.prompts(wanted) if self._trains else self.prompts.remember(wanted)
        start, _ = samples.stack(self._encoded(asked, text), self.device)
        no_text = text[unprompted[0]] if unprompted else None
        return flow.sample(
            self.generator, start, settings.sampling_steps, settings.guidance, settings.guide_above, no_text
        )

    def through_adapter(self, robot: int, situation: Situation, actions: np.ndarray) -> np.ndarray:
        transform, state = self.transforms[robot], situation.history[-1].state
        chunk = actions[np.minimum(np.arange(transform.chunk), len(actions) - 1)]
        rows, _ = transform.rows(state, chunk, self.arch.action_dim)
        return transform.commands(rows, state)[: min(self.settings.execute or transform.chunk, len(actions))]

    def _question(self, transform: Transform, situation: Situation) -> Sample:
        now, rng = situation.history[-1], np.random.default_rng([situation.seed, situation.step])
        clean_frames, _, clean_rows = samples.conditioning("policy", transform, rng)
        rows, _ = transform.rows(now.state, None, self.arch.action_dim)
        prompt = self.tokenizer.encode(samples.acting_prompt(transform, situation.task))
        noise = samples.draw_noise(transform, self.arch.latent_channel, rows, rng)
        pictures = [torch.tensor(now.pictures[camera])[None] for camera in transform.convention.cameras]
        return Sample(
            transform, prompt, rows, clean_frames, clean_rows, *noise, 1.0, pictures or transform.blank(1)
        )
