"""This module loads a vision-language model whole, so that it can reply to chats."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForImageTextToText, logging

from embodia.errors import InputError
from embodia.platform import devices
from embodia.policies import Precision
from embodia.policies.base_model import BaseModelRef
from embodia.policies.planning import Chat, Reply
from embodia.policies.vlm.chats import Chats, uploaded
from embodia.policies.vlm.config import VlmConfig
from embodia.policies.vlm.weights import Finetunes


class ActingVlm:
    """This class implements `Planner` on this process's device. One thread at a time may call it."""

    def __init__(self, settings: VlmConfig, base: BaseModelRef, precision: Precision | None) -> None:
        self._device = devices.current()
        devices.refuse_missing_kernels(self._device)
        self._chats = Chats(base, settings.picture_size)
        logging.disable_progress_bar()
        self.model, loading = AutoModelForImageTextToText.from_pretrained(
            base.folder(),
            dtype="float32" if self._device.type == "cpu" else precision or "auto",  # most CPUs lack bf16
            device_map=self._device,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # those are code from the hub
            output_loading_info=True,
        )
        if loading["missing_keys"]:  # transformers fills them with random values
            name = min(loading["missing_keys"])
            raise InputError(f"{base.location} lacks the tensor {name}. Download the model again.")
        finetunes = Finetunes(base.overlays)
        parameters = dict(self.model.named_parameters())
        finetunes.refuse_unknown(parameters)
        with torch.no_grad():
            for name, parameter in parameters.items():
                parameter.copy_(finetunes.applied(name, parameter))

    def reply(self, chats: Sequence[Chat], max_tokens: int) -> list[Reply]:
        """Continue each chat as the assistant, by greedy decoding of at most `max_tokens` tokens."""
        if not chats:
            return []
        prompts = [self._chats.prompt(chat, max_tokens) for chat in chats]
        batch = uploaded(self._chats.batch(prompts, "left"), self._device, self.model.dtype)
        return self._chats.replies(self.model, batch, max_tokens, in_step=False)
