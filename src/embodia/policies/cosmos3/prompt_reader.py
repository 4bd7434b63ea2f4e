"""This module gives prompts their keys and values, and runs the reasoner as seldom as memory allows."""

import gc
from collections.abc import Iterable, Sequence
from itertools import batched

import torch
from torch import Tensor

from embodia.datasets.windows import Windows
from embodia.policies.cosmos3.config import Cosmos3Config
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.reasoner import Prompt, Reasoner
from embodia.policies.cosmos3.transforms.samples import possible_prompts
from embodia.policies.cosmos3.transforms.transform import Transform

_PROMPTS_PER_BATCH = 32
_REMEMBERED_WHEN_ACTING = 128
_TOKENS_OF_EMPTY_PROMPT = 10  # the chat template's
_CHARACTERS_PER_TOKEN = 3.6


def bytes_per_token(arch: Architecture, dtype: torch.dtype) -> int:
    """Return the size of one prompt token's keys and values, over all layers."""
    return arch.num_hidden_layers * 2 * arch.key_size * dtype.itemsize


def typical_tokens(text: str) -> int:
    """Estimate how many tokens NVIDIA's tokenizers give, so that a job can be planned without them."""
    return _TOKENS_OF_EMPTY_PROMPT + round(len(text) / _CHARACTERS_PER_TOKEN)


def prompts_to_keep(
    settings: Cosmos3Config,
    arch: Architecture,
    dtype: torch.dtype,
    data: Sequence[tuple[Transform, Windows]],
) -> list[str]:
    """Return every prompt that a run can need, or none if their keys and values exceed the cache's budget."""
    tokens_left = settings.prompt_cache_gib * 2**30 / bytes_per_token(arch, dtype)
    texts = {"": None}  # an ordered set
    for transform, windows in data:
        for text in possible_prompts(transform, windows, list(settings.modes)):
            if text not in texts:
                texts[text] = None
                tokens_left -= typical_tokens(text)
            if tokens_left <= 0:
                return []
    return list(texts)


class PromptReader:
    """A prompt reader returns the reasoner's output for prompts, from a cache where it can.

    Running a sharded reasoner is a collective, so in training, whether it runs never depends on what one
    rank holds: either every prompt is cached, or none is.
    """

    def __init__(self, reasoner: Reasoner) -> None:
        self.reasoner: Reasoner | None = reasoner
        self._kept: dict[Prompt, Tensor] = {}

    def keep_all(self, prompts: Iterable[Prompt]) -> None:
        """Cache every prompt that will be needed, and free the reasoner. All ranks must give the same."""
        assert self.reasoner is not None
        for batch in batched(prompts, _PROMPTS_PER_BATCH):
            self._kept.update(zip(batch, self.reasoner(batch), strict=True))
        self.reasoner = None
        gc.collect()  # FSDP2's hooks form cycles

    def __call__(self, prompts: Iterable[Prompt]) -> dict[Prompt, Tensor]:
        """Return the keys and values of at least these prompts, while training. Every rank calls this."""
        if self.reasoner is None:
            return self._kept
        distinct = list(dict.fromkeys(prompts))
        return dict(zip(distinct, self.reasoner(distinct), strict=True))

    def remember(self, prompts: Iterable[Prompt]) -> dict[Prompt, Tensor]:
        """Return the prompts' keys and values, and cache those most recently used.

        Only new prompts go through the reasoner, which therefore must not be sharded.
        """
        assert self.reasoner is not None
        distinct = list(dict.fromkeys(prompts))
        new = [prompt for prompt in distinct if prompt not in self._kept]
        if new:
            self._kept.update(zip(new, self.reasoner.forward_unbatched(new), strict=True))
        requested = {prompt: self._kept.pop(prompt) for prompt in distinct}
        most_recent = dict(list(self._kept.items())[-_REMEMBERED_WHEN_ACTING:])
        self._kept = most_recent | requested
        return requested
