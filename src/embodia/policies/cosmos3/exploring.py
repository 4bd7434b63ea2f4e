"""This module implements the `Explores` protocol for Cosmos3.

A decision keeps the input of the sampler's last step, and the learner repeats only that step. It thus needs
neither pictures nor the VAE, and no more memory than imitation does. The time grid is shifted towards noise,
so with up to eight steps the last one covers over 40% of the way.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embodia.embodiment import Situation
from embodia.platform import devices
from embodia.policies.cosmos3 import cost
from embodia.policies.cosmos3.model import flow, unipc
from embodia.policies.cosmos3.model.layout import Clips
from embodia.policies.cosmos3.model.reasoner import Prompt
from embodia.policies.cosmos3.model.weights import Weights, lora_update
from embodia.policies.cosmos3.policy import Cosmos3Policy
from embodia.policies.cosmos3.transforms.samples import Sample, stack
from embodia.policies.cosmos3.transforms.transform import Transform
from embodia.policies.exploring import Decision, Means, decide
from embodia.policies.hooks import inputs_of


class LastStep(NamedTuple):
    """This is what the generator is given in the sampler's last step."""

    robot: int
    prompt: Prompt
    video: np.ndarray  # the present frame's latents, and the partly denoised ones of any future frames
    rows: np.ndarray  # the state, if any, and the partly denoised actions


class _Encoded(NamedTuple):
    """An encoded decision has its prompts' keys and values."""

    sample: Sample
    empty_prompt: Tensor | None  # if the last step is guided


class ExploringCosmos3(Cosmos3Policy):
    """This is Cosmos3 with what reinforcement learning needs. `Explores` describes its methods."""

    @property
    def feature_size(self) -> int:
        return 2 * self.arch.hidden_size

    @property
    def _last_step(self) -> unipc.Step:
        return unipc.schedule(self.settings.sampling_steps)[-1]

    @property
    def _guides_last_step(self) -> bool:
        return self.settings.guidance != 1 and self._last_step.timestep > self.settings.guide_above

    @torch.no_grad()
    def explore(
        self, robot: int, situations: Sequence[Situation], noise: float
    ) -> tuple[np.ndarray, list[Decision]]:
        transform = self.transforms[robot]
        samples = [self._acting_sample(transform, situation) for situation in situations]
        noisy = self.denoise(samples, rows_only=self._takes_short_cuts, takes_last_step=False)
        empty = self.tokenizer.encode("")
        empty_prompt = self.prompts.remember([empty])[empty] if self._guides_last_step else None
        chunks = self._finish(transform, noisy, empty_prompt).cpu().numpy()
        videos = noisy.video.cpu().numpy()
        rows = noisy.rows.cpu().numpy()

        decisions = []
        commands = []
        for index, (situation, chunk) in enumerate(zip(situations, chunks, strict=True)):
            inputs = LastStep(robot, samples[index].prompt, videos[index], rows[index])
            decision = decide(situation, inputs, chunk[: self.executed_length], noise)
            decisions.append(decision)
            commands.append(transform.space.commands(decision.action, situation.history[-1].state))
        return np.stack(commands), decisions

    def _finish(self, transform: Transform, noisy: Clips, empty_prompt: Tensor | None) -> Tensor:
        """Take the sampler's last step, and return the actions' real columns, [samples, chunk, width]."""
        rows = flow.last_step(self.generator, noisy, self._last_step, self.settings.guidance, empty_prompt)
        return rows[:, transform.state_rows :, : transform.width]

    @torch.no_grad()
    def load_trained(self, tensors: Mapping[str, Tensor]) -> None:
        start = Weights(self.folder, self.spec.base.overlays)
        for name in tensors:
            if name.endswith(".lora_A"):
                # Merging into the starting weights, as loading a checkpoint does, lets no rounding add up.
                layer = name.removesuffix("lora_A")
                update = lora_update(tensors[name].to(self.device), tensors[layer + "lora_B"].to(self.device))
                merged = start.read(layer + "weight").to(self.device) + update
                self.generator.get_parameter(layer + "weight").copy_(merged)
            elif not name.endswith(".lora_B"):
                self.generator.get_parameter(name).copy_(tensors[name])

    @torch.no_grad()
    def encode_inputs(self, inputs: Sequence[LastStep]) -> list[_Encoded]:
        prompts = [given.prompt for given in inputs]
        if self._guides_last_step:
            prompts.append(self.tokenizer.encode(""))
        text = self.prompts(prompts)
        empty_prompt = text[prompts[-1]] if self._guides_last_step else None
        return [_Encoded(self._sample(given, text[given.prompt]), empty_prompt) for given in inputs]

    def _sample(self, given: LastStep, text: Tensor) -> Sample:
        """Return a sample whose data and noise are the same, namely the input of the last step."""
        transform = self.transforms[given.robot]
        return Sample(
            transform=transform,
            prompt=given.prompt,
            rows=given.rows,
            clean_frames=1,
            clean_rows=transform.state_rows,
            video_noise=given.video,
            row_noise=given.rows,
            sigma=self._last_step.sigma,
            hides_future=self.settings.hides_future("policy"),
            latents=devices.upload(torch.tensor(given.video), self.device),
            text=text,
        )

    def means(self, encoded: Sequence[_Encoded]) -> Means:
        samples = [each.sample for each in encoded]
        path, _ = stack(samples, self.device)
        generator = self.generator
        with inputs_of(generator.proj_out) as patches, inputs_of(generator.action_proj_out) as rows:
            chunks = self._finish(samples[0].transform, path.clean, encoded[0].empty_prompt)
        # The first call of each head is that of the prompted branch.
        features = torch.cat([patches[0].float().mean(1), rows[0].float().mean(1)], dim=1)
        return Means(chunks[:, : self.executed_length], features)

    def flops_of_means(self, inputs: Sequence[LastStep]) -> float:
        lora = bool(self.settings.lora_rank)
        total = 0.0
        for given in inputs:
            transform = self.transforms[given.robot]
            if self.settings.samples_actions_only:
                tokens = cost.present_tokens(self.arch, transform)
            else:
                tokens = cost.video_tokens(self.arch, transform) + transform.row_count
            total += cost.generator_flops(self.arch, tokens, len(given.prompt), lora)
        return 2 * total if self._guides_last_step else total
