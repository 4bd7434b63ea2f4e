"""This module finds a model's files, and builds the model that they describe, without its weights."""

import copy
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForImageTextToText,
)

from embodia.errors import InputError
from embodia.platform.storage import hub
from embodia.platform.storage.copies import local_copy
from embodia.platform.storage.files import existing, inside, read_json
from embodia.policies.base_model import BaseModelRef

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"

_SINGLE_FILE = "model.safetensors"
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")  # the configurations, the template and the tokenizer
_QWEN3_VL_235B = {
    "model_type": "qwen3_vl_moe",
    "text_config": {
        "num_hidden_layers": 94,
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
        "vocab_size": 151936,
    },
    "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096},
    "tie_word_embeddings": False,
}
# These sizes let a built-in recipe be planned without a network. Training reads the model's own file.
_PUBLISHED_SIZES = {f"Qwen/Qwen3-VL-235B-A22B-{kind}": _QWEN3_VL_235B for kind in ("Instruct", "Thinking")}


def config_to_plan_with(model: str) -> Any:
    """Return the configuration of a folder or of a model on the hub, and fetch no other file."""
    if not hub.is_hub_name(model):
        return _config_in(existing(model, "a model's folder or a checkpoint, or a name on the hub"), model)
    if model in _PUBLISHED_SIZES:
        return AutoConfig.for_model(**copy.deepcopy(_PUBLISHED_SIZES[model]))
    return _config_in(hub.download(model, None, [CONFIG]), model)


def config_of(base: BaseModelRef) -> Any:
    """Return a base model's configuration."""
    return _config_in(base.folder(), base.location)


def _config_in(folder: Path, name: str) -> Any:
    if not (folder / CONFIG).is_file():
        raise InputError(f"{name} has no {CONFIG}. Give a vision-language model that transformers loads.")
    kind = str(read_json(folder / CONFIG).get("model_type", "unnamed"))
    if kind not in CONFIG_MAPPING:
        raise InputError(
            f"transformers does not know {name}, whose model type is {kind}, and Embodia runs no code from a "
            "model's files. Update transformers, or choose another model."
        )
    if CONFIG_MAPPING[kind] not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise InputError(
            f"{name} is a {kind} model, which does not answer pictures with text. Choose one that does."
        )
    config = AutoConfig.from_pretrained(local_copy(folder / CONFIG), trust_remote_code=False)
    if config.is_encoder_decoder:
        raise InputError(
            f"{name} is an encoder-decoder model, and a planner continues a chat. Choose another."
        )
    return config


def find(model: str) -> BaseModelRef:
    """Return a reference to a vision-language model. Its weights are fetched only once it is known as one."""
    if hub.is_hub_name(model):
        folder = hub.download(model, None, _SMALL_FILES)
    else:
        folder = existing(model, "a model's folder or a checkpoint, or a name on the hub")
    _config_in(folder, model)
    base = BaseModelRef.find(model, [*_SMALL_FILES, *_weight_names(folder)])
    for file in weight_files(base.folder()):
        if not file.is_file():
            raise InputError(
                f"{model} lacks {file.name}. Download it again, with its weights as safetensors."
            )
    return base


def weight_files(folder: Path) -> list[Path]:
    """Return a model's safetensors files. Cosmos3's index names some that lie in its subfolders."""
    return [inside(folder, name) for name in _weight_names(folder)]


def _weight_names(folder: Path) -> list[str]:
    if (folder / INDEX).is_file() and not (folder / _SINGLE_FILE).is_file():
        return sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    return [_SINGLE_FILE]


def empty_model(config: Any, dtype: torch.dtype, *, real_buffers: bool = False) -> Any:
    """Build a model with its parameters on the meta device. Real buffers hold what no file does."""
    with init_empty_weights(include_buffers=not real_buffers):
        model = AutoModelForImageTextToText.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=False
        )
    model.tie_weights()  # moving them to the meta device has untied them
    return model.eval()  # dropout would make a result depend on the number of ranks
