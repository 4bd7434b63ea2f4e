"""Gives prompts their keys and values, with as few passes of the reasoner as the budget allows."""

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

_PROMPTS_PER_PASS = 32
_REMEMBERED_WHEN_ACTING = 128


def bytes_per_token(arch: Architecture, dtype: torch.dtype) -> int:
    return arch.num_hidden_layers * 2 * arch.key_size * dtype.itemsize


def typical_tokens(text: str) -> int:
    """About what NVIDIA's tokenizers give. It lets a job be planned without them."""
    return 10 + round(len(text) / 3.6)


def prompts_to_keep(
    settings: Cosmos3Config,
    arch: Architecture,
    dtype: torch.dtype,
    data: Sequence[tuple[Transform, Windows]],
) -> list[str]:
    """Every prompt that can come, or none if their keys and values exceed the budget."""
    tokens_left = settings.prompt_cache_gib * 2**30 / bytes_per_token(arch, dtype)
    texts = {"": None}
    for transform, windows in data:
        for text in possible_prompts(transform, windows, list(settings.modes)):
            if text not in texts:
                texts[text], tokens_left = None, tokens_left - typical_tokens(text)
            if tokens_left <= 0:
                return []
    return list(texts)


class PromptReader:
    """A sharded reasoner's pass is a collective, so whether it runs never depends on what one rank holds."""

    def __init__(self, reasoner: Reasoner) -> None:
        self.reasoner: Reasoner | None = reasoner
        self._kept: dict[Prompt, Tensor] = {}

    def keep_all(self, prompts: Iterable[Prompt]) -> None:
        """Reads every prompt that will be asked for, then frees the reasoner. All ranks give the same."""
        assert self.reasoner is not None
        for some in batched(prompts, _PROMPTS_PER_PASS):
            self._kept.update(zip(some, self.reasoner(some), strict=True))
        self.reasoner = None
        gc.collect()  # FSDP2's hooks form cycles

    def __call__(self, prompts: Iterable[Prompt]) -> dict[Prompt, Tensor]:
        if self.reasoner is None:
            return self._kept
        distinct = list(dict.fromkeys(prompts))
        return dict(zip(distinct, self.reasoner(distinct), strict=True))

    def remember(self, prompts: Iterable[Prompt]) -> dict[Prompt, Tensor]:
        """For a reasoner that is not sharded: only new prompts take a pass."""
        assert self.reasoner is not None
        distinct = list(dict.fromkeys(prompts))
        if new := [prompt for prompt in distinct if prompt not in self._kept]:
            self._kept.update(zip(new, self.reasoner.each_alone(new), strict=True))
        wanted = {prompt: self._kept.pop(prompt) for prompt in distinct}
        self._kept = dict(list(self._kept.items())[-_REMEMBERED_WHEN_ACTING:]) | wanted
        return wanted
