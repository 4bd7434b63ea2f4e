"""This module gives instructions their T5 features, and keeps T5 out of memory where it can.

T5-XXL's encoder is four times as large as RDT-1B. So the features of the instructions that are known ahead
are computed once and stored on disk, where all ranks and later runs find them.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from importlib.util import find_spec
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from transformers import T5Config, T5EncoderModel, T5Tokenizer

from embodia.errors import InputError
from embodia.policies.base_model import BaseModelRef
from embodia.policies.rdt.architecture import Architecture
from embodia.policies.rdt.encoders import TEXT, folder_of
from embodia.policies.toolkit import digest, home, replacing, say
from embodia.policies.torch_toolkit import free_memory, release_memory

_KEPT_IN_MEMORY = 256  # instructions
_TOKENS_PER_BATCH = 4096
_SHARE_FOR_WEIGHTS = 0.6  # of a device's free memory. A larger encoder runs on the CPU
_LARGE = 2**30  # bytes, from which loading takes long enough to be announced
_TENSOR = "features"
_WORDS_SHOWN = 40  # characters


def read_config(source: BaseModelRef, arch: Architecture) -> Any:
    """Return the encoder's configuration, or refuse one whose features the model cannot take."""
    folder = folder_of(source)
    TEXT.check_type(folder, source.location)
    if not (folder / "tokenizer.json").is_file():
        if not (folder / "spiece.model").is_file():  # transformers would make a tokenizer without words
            raise InputError(f"{source.location} has no tokenizer. Download it again.")
        if find_spec("sentencepiece") is None:
            raise InputError(
                f"The tokenizer of {source.location} needs Embodia's extra `rdt`, which is not installed "
                "(sentencepiece is missing). Install Embodia again, as in: pip install '.[rdt]'"
            )
    with TEXT.reading(source):
        config = T5Config.from_pretrained(folder)
    if config.d_model != arch.lang_token_dim:
        raise InputError(
            f"{source.location} gives features of width {config.d_model}, and the model takes "
            f"{arch.lang_token_dim}. Give the encoder that it was trained with, as policy.text_encoder or in "
            f"its folder {TEXT.key}."
        )
    return config


class TextFeatures:
    """This class returns an instruction's features, [tokens, width], on the CPU. Any thread may call it."""

    def __init__(
        self, source: BaseModelRef, arch: Architecture, device: torch.device, dtype: torch.dtype, trains: bool
    ) -> None:
        """Unless the policy `trains`, the encoder stays loaded after an instruction that was not stored."""
        self._source = source
        self._arch = arch
        self._device = device
        self._dtype = dtype
        self._trains = trains
        self._folder = home() / "cache/text" / digest([source.fingerprint, str(dtype)])
        self._encoder: Any = None
        self._remembered = lru_cache(_KEPT_IN_MEMORY)(self._read_or_encode)

    def __call__(self, text: str) -> Tensor:
        return self._remembered(text)

    def tokens(self, text: str) -> list[int]:
        """Return an instruction's tokens. The last one marks its end, so even an empty one has a token."""
        return self._tokenizer(text, verbose=False)["input_ids"]

    def store(self, texts: Iterable[str]) -> None:
        """Compute the features that are not on disk yet, and then let go of the encoder.

        Of the ranks that share a disk, one does the work while the others wait.
        """
        missing = [text for text in dict.fromkeys(texts) if not self._path(text).exists()]
        if not missing:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / ".lock"):
            for text, features in self._encode([text for text in missing if not self._path(text).exists()]):
                with replacing(self._path(text)) as scratch:
                    scratch.write_bytes(save({_TENSOR: features}))
            self._encoder = None
        release_memory()

    def _path(self, text: str) -> Path:
        return self._folder / f"{hashlib.sha256(text.encode(errors='replace')).hexdigest()}.safetensors"

    def _read_or_encode(self, text: str) -> Tensor:
        path = self._path(text)
        try:
            return load(path.read_bytes())[_TENSOR]
        except SafetensorError:
            path.unlink(missing_ok=True)
        except FileNotFoundError:
            pass
        if self._trains:
            self.store([text])
            return load(path.read_bytes())[_TENSOR]
        # It is not stored, because a server's clients could otherwise fill the disk.
        [(_, features)] = self._encode([text])
        return features

    def _encode(self, texts: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield each text with its features. A batch holds texts of one length, and so needs no padding."""
        by_length: dict[int, list[tuple[str, list[int]]]] = defaultdict(list)
        for text in texts:
            tokens = self.tokens(text)
            if len(tokens) > self._arch.max_lang_cond_len:
                raise InputError(
                    f"The instruction {text[:_WORDS_SHOWN]!r}... has {len(tokens):,} tokens, and the model "
                    f"takes {self._arch.max_lang_cond_len:,}. Shorten it."
                )
            by_length[len(tokens)].append((text, tokens))
        for length, group in by_length.items():
            if self._encoder is None:
                self._encoder = self._load_encoder()
            for batch in batched(group, max(_TOKENS_PER_BATCH // length, 1)):
                ids = torch.tensor([tokens for _, tokens in batch], device=self._encoder.device)
                features = self._encoder(input_ids=ids).last_hidden_state.to("cpu", self._dtype)
                yield from zip((text for text, _ in batch), features.contiguous(), strict=True)

    @cached_property
    def _tokenizer(self) -> Any:
        read_config(self._source, self._arch)
        with TEXT.reading(self._source):
            return T5Tokenizer.from_pretrained(folder_of(self._source))

    def _load_encoder(self) -> Any:
        config = read_config(self._source, self._arch)
        with torch.device("meta"):
            size = T5EncoderModel(config).num_parameters() * self._dtype.itemsize
        if size > _LARGE:
            say(f"Loading {self._source.location}, for instructions that it has not encoded yet.")
        encoder = TEXT.load(T5EncoderModel, self._source, config, self._dtype)
        return encoder.to(self._device) if size < _SHARE_FOR_WEIGHTS * free_memory(self._device) else encoder
