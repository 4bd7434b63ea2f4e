"""This module estimates what one decision of Cosmos3 costs in reinforcement learning, from sizes alone."""

import math

import torch

from embodia.embodiment import Embodiment
from embodia.policies import PolicySpec
from embodia.policies.cosmos3 import cost, workload
from embodia.policies.cosmos3.config import Cosmos3Config
from embodia.policies.cosmos3.model import unipc
from embodia.policies.cosmos3.prompt_reader import bytes_per_token, typical_tokens
from embodia.policies.workload import TRAINING_PER_FORWARD_FLOPS, DecisionCost, SampleCost

_FP32_BYTES = 4


def estimate(
    settings: Cosmos3Config,
    model: str | PolicySpec,
    embodiment: Embodiment,
    dtype: torch.dtype,
    compiled: bool,
) -> DecisionCost:
    """Estimate a decision's cost. The learner repeats only the sampler's last step, from stored latents."""
    arch, vae_width = workload.model_sizes(model)
    transform = workload.transform_without_data(settings, model, embodiment)
    frames, *sides = transform.latent_shape
    if settings.samples_actions_only:
        frames = 1
        tokens = cost.present_tokens(arch, transform)
    else:
        tokens = cost.video_tokens(arch, transform) + transform.row_count
    prompt_tokens = typical_tokens(transform.prompt(workload.TYPICAL_TASK, 0))
    prompt_bytes = prompt_tokens * bytes_per_token(arch, dtype)
    stored = _FP32_BYTES * (
        arch.latent_channel * frames * math.prod(sides) + transform.row_count * arch.action_dim
    )

    # A guided step runs the generator with the prompt and without it.
    passes = [
        2 if settings.guidance != 1 and step.timestep > settings.guide_above else 1
        for step in unipc.schedule(settings.sampling_steps)
    ]
    all_tokens = passes[-1] * tokens
    itemsize = dtype.itemsize
    per_token = workload.block_bytes_per_token(arch, itemsize, compiled)
    sample = SampleCost(
        flops=passes[-1] * cost.generator_flops(arch, tokens, prompt_tokens, bool(settings.lora_rank)),
        other_flops=cost.reasoner_flops(arch, prompt_tokens),
        loaded=stored + prompt_bytes,
        encoding=0,
        encoded_together=1,
        outside_blocks=prompt_bytes + 2 * stored + _FP32_BYTES * all_tokens * arch.head_dim,
        shared=2 * arch.key_size * all_tokens * itemsize,
        kept=per_token.kept * all_tokens + 2 * arch.key_size * prompt_tokens * itemsize,
        products=per_token.products * all_tokens,
        inputs=arch.hidden_size * all_tokens * itemsize,
        scratch=per_token.scratch * all_tokens,
    )
    forward_flops = cost.generator_flops(arch, tokens, prompt_tokens, lora=False) / TRAINING_PER_FORWARD_FLOPS
    encoding_flops = workload.vae_flops_per_pixel(vae_width) * math.prod(transform.canvas.size)
    return DecisionCost(
        sample=sample,
        acting_flops=encoding_flops + sum(passes) * forward_flops,
        stored=stored,
        steps=settings.execute or settings.chunk,
        feature_size=2 * arch.hidden_size,
    )
