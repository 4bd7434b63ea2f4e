"""This module turns a situation into the sample that Cosmos3 denoises in order to act."""

from dataclasses import replace

import numpy as np
import torch

from embodia.embodiment import Situation
from embodia.policies.chunks import chunking_method, padded, trained_delay
from embodia.policies.cosmos3.config import Cosmos3Config
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.real_time import prefix_weights
from embodia.policies.cosmos3.transforms.prompt import Tokenizer
from embodia.policies.cosmos3.transforms.samples import Sample, acting_prompt, pure_noise
from embodia.policies.cosmos3.transforms.transform import Transform


def acting_sample(
    transform: Transform,
    situation: Situation,
    settings: Cosmos3Config,
    arch: Architecture,
    tokenizer: Tokenizer,
) -> Sample:
    """Return the sample to denoise in a situation. Its noise follows from the seed and the step."""
    now = situation.history[-1]
    rng = np.random.default_rng([situation.seed, situation.step])
    rows, _ = transform.rows(now.state, None, arch.action_dim)
    prompt = tokenizer.encode(acting_prompt(transform, situation.task))
    frames = 1 if settings.samples_actions_only else None
    sample = pure_noise(transform, settings, "policy", prompt, rows, arch.latent_channel, rng, frames)
    pictures = [torch.tensor(now.pictures[camera])[None] for camera in transform.config.cameras]
    sample = replace(sample, pictures=pictures or transform.blank(1))
    return _joined_to_previous_chunk(sample, situation, settings)


def _joined_to_previous_chunk(sample: Sample, situation: Situation, settings: Cosmos3Config) -> Sample:
    """Give the sample the previous chunk's actions for real-time chunking, as clean rows or as a target."""
    previous = situation.previous_actions
    method = chunking_method(settings.real_time_chunking, settings.max_delay)
    if previous is None or not len(previous) or method == "none":
        return sample
    transform = sample.transform
    # Relative poses must be taken from the present state, and not from the previous chunk's.
    state = situation.history[-1].state
    rows, _ = transform.rows(state, padded(previous, transform.chunk), sample.rows.shape[1])
    overlap = min(len(previous), transform.chunk)
    delay = min(situation.delay, overlap)
    if method == "trained":
        clean_actions = trained_delay(delay, settings.max_delay)
        return replace(sample, rows=rows, clean_rows=transform.state_rows + clean_actions)
    weights = prefix_weights(delay, overlap, transform.chunk)
    return replace(sample, rows=rows, row_weights=np.pad(weights, (transform.state_rows, 0)))
