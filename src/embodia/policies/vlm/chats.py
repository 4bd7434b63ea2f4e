"""This module turns chats into a model's inputs, and what the model writes back into text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoProcessor, GenerationConfig

from embodia.errors import InputError
from embodia.platform import devices
from embodia.platform.storage.files import read_json
from embodia.policies.base_model import BaseModelRef
from embodia.policies.planning import Chat, Reply
from embodia.policies.vlm import folders

GENERATION_CONFIG = "generation_config.json"

_TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")

type Inputs = dict[str, Tensor]  # the arguments of a model's `forward`


class Chats:
    """This class holds a model's processor, which is set to the planner's picture size."""

    def __init__(self, base: BaseModelRef, picture_size: int | None) -> None:
        self._name = base.location
        folder = base.folder()
        config = folders.config_of(base)
        try:
            self.processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"transformers cannot load the processor of {self._name}: {cause}") from error
        if not (
            hasattr(self.processor, "image_processor") and getattr(self.processor, "chat_template", None)
        ):
            raise InputError(
                f"{self._name} has no chat template for pictures and text. Choose a version of it that is "
                "tuned for instructions."
            )
        self.takes_any_size = bool(picture_size and _set_picture_size(self.processor, config, picture_size))
        if "mm_token_type_ids" in self.processor.model_input_names:
            self.processor.return_mm_token_type_ids = True  # Cosmos3 Edge needs them, and leaves them out
        self._tokenizer = self.processor.tokenizer
        added = self._tokenizer.added_tokens_decoder.values()
        self._control_tokens = {
            *self._tokenizer.all_special_tokens,
            *(one.content for one in added if one.special),
        }
        self._stops = _stop_tokens(folder, self._tokenizer)
        self._padding = (
            self._stops[0] if self._tokenizer.pad_token_id is None else self._tokenizer.pad_token_id
        )
        self._context = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.tokens("")  # the first call configures the tokenizer, which loader threads must not do at once

    def tokens(self, text: str) -> list[int]:
        """Return the tokens of a plain text."""
        return self._tokenizer(text, add_special_tokens=False, padding=False)["input_ids"]

    def refuse_control_tokens(self, text: str) -> None:
        """Refuse a text that the model would take for a picture or for the end of a turn."""
        for token in sorted(self._control_tokens):
            if token in text:
                raise InputError(
                    f"{text[:200]!r} holds {token}, which {self._name} reads as a control token."
                )

    def prompt(self, chat: Chat, new_tokens: int) -> Inputs:
        """Return the inputs that ask for the assistant's next turn, as a batch of one."""
        for message in chat:
            self.refuse_control_tokens("".join(part.get("text", "") for part in message["content"]))
        try:
            inputs = self.processor.apply_chat_template(
                chat,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs={"padding": False},
            )
        except (TemplateError, ValueError) as error:
            raise InputError(f"{self._name} cannot take this chat: {error}") from error
        length = inputs["input_ids"].shape[1]
        if self._context and length + new_tokens > self._context:
            raise InputError(
                f"The chat has {length:,} tokens and its answer up to {new_tokens:,}, and {self._name} takes "
                f"{self._context:,} in all. Give it fewer or smaller pictures, or less text."
            )
        return dict(inputs)

    def answer(self, chat: Chat) -> list[int]:
        """Return the tokens to write for a chat's last turn, up to the one that ends it."""
        asked = self.tokens(self.processor.apply_chat_template(chat[:-1], add_generation_prompt=True))
        whole = self.tokens(self.processor.apply_chat_template(chat))
        if whole[: len(asked)] == asked:
            tokens = whole[len(asked) :]
        else:  # this template writes a finished turn in another way than it opens one
            tokens = self.tokens(chat[-1]["content"][0]["text"])
        end = self._end_of(tokens)
        return [*tokens, self._stops[0]] if end is None else tokens[: end + 1]

    def _end_of(self, tokens: Sequence[int]) -> int | None:
        return next((index for index, token in enumerate(tokens) if token in self._stops), None)

    def batch(self, samples: Sequence[Inputs], side: Literal["left", "right"]) -> Inputs:
        """Join inputs into one batch. Tokens are padded on `side`, and all else with zeros at the end."""
        batch = {}
        for name in dict.fromkeys(name for sample in samples for name in sample):
            having = [sample for sample in samples if name in sample]
            at_start = side == "left" and all(_is_by_token(name, sample) for sample in having)
            value = self._padding if name == "input_ids" else 0
            batch[name] = _joined([sample[name] for sample in having], value, at_start)
        return batch

    def replies(self, model: Any, batch: Mapping[str, Any], max_tokens: int, *, in_step: bool) -> list[Reply]:
        """Continue a batch greedily. With `in_step`, a rank runs the model until all have finished."""
        # The model's own settings may ask for sampling or for penalties.
        model.generation_config = GenerationConfig(eos_token_id=self._stops, pad_token_id=self._padding)
        with torch.no_grad():
            written = model.generate(
                **batch, do_sample=False, max_new_tokens=max_tokens, use_cache=True, synced_gpus=in_step
            )
        lengths = batch["attention_mask"].sum(dim=1).tolist()
        replies = []
        for length, tokens in zip(lengths, written[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
            end = self._end_of(tokens)
            text = self._tokenizer.decode(tokens[:end], skip_special_tokens=True).strip()
            replies.append(Reply(text, length, len(tokens) if end is None else end + 1, is_cut=end is None))
        return replies


def continued(prompt: Inputs, tokens: Sequence[int]) -> Inputs:
    """Return a prompt with more text after it. Masks and token types go on as they are at its last token."""
    inputs = dict(prompt)
    for name, value in prompt.items():
        if name == "input_ids":
            inputs[name] = torch.cat([value, value.new_tensor([tokens])], dim=1)
        elif _is_by_token(name, prompt):
            inputs[name] = torch.cat([value, *[value[:, -1:]] * len(tokens)], dim=1)
    return inputs


def uploaded(inputs: Inputs, device: torch.device, dtype: torch.dtype) -> Inputs:
    """Return inputs on a device, with their pixels in `dtype`. Not every model converts those itself."""
    on_device = {name: devices.upload(value, device) for name, value in inputs.items()}
    return {name: one.to(dtype) if one.is_floating_point() else one for name, one in on_device.items()}


def _is_by_token(name: str, inputs: Inputs) -> bool:
    return "pixel" not in name and inputs[name].shape[:2] == inputs["input_ids"].shape


def _joined(tensors: Sequence[Tensor], value: int, at_start: bool) -> Tensor:
    """Concatenate tensors, padded to one size in all other axes. `at_start` applies to the second axis."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        widths: list[int] = []
        for axis in reversed(range(1, tensor.ndim)):
            missing = shape[axis] - tensor.shape[axis]
            widths += (missing, 0) if axis == 1 and at_start else (0, missing)
        padded.append(F.pad(tensor, widths, value=value))
    return torch.cat(padded)


def _stop_tokens(folder: Path, tokenizer: Any) -> list[int]:
    file = folder / GENERATION_CONFIG
    listed = read_json(file).get("eos_token_id") if file.is_file() else None
    stops = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return [token for token in dict.fromkeys(stops) if token is not None]


def _set_picture_size(processor: Any, config: Any, side: int) -> bool:
    """Have a processor keep each picture in one piece, and tell whether it also takes `side` as its size."""
    values = processor.image_processor.to_dict()
    changes: dict[str, Any] = {switch: False for switch in _TILING_SWITCHES if switch in values}
    if "max_image_size" in values and hasattr(config, "scale_factor"):  # SmolVLM and Idefics3 take a square
        token_side = config.vision_config.patch_size * config.scale_factor
        if side % token_side:
            raise InputError(
                f"policy.picture_size is {side}, and this model needs a multiple of {token_side}."
            )
        changes |= {"size": {"longest_edge": side}, "max_image_size": {"longest_edge": side}}
        processor.image_seq_len = (side // token_side) ** 2
    elif "merge_size" in values and values.get("size", {}).get("longest_edge"):  # Qwen's limits count pixels
        fewest = min(values["size"]["shortest_edge"], side**2)
        changes["size"] = {"shortest_edge": fewest, "longest_edge": side**2}
    processor.image_processor = type(processor.image_processor).from_dict(values | changes)
    return "size" in changes
