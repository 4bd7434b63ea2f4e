"""This module makes the built-in model `tiny`, a small RDT that brings its own encoders.

The network and the T5 are random. A random SigLIP would show little but the background, so this one is only
a patch embedding, fitted to the data: it gives each patch's place, and how it differs from the mean picture.
"""

import math
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import SiglipVisionConfig, SiglipVisionModel, T5Config, T5EncoderModel, T5Tokenizer

from embodia.datasets.windows import Windows
from embodia.policies.rdt import weights
from embodia.policies.rdt.architecture import Architecture, PictureGrid, TransformerSizes
from embodia.policies.rdt.config import RdtConfig
from embodia.policies.rdt.encoders import TEXT, VISION, quiet_transformers
from embodia.policies.rdt.model import Rdt
from embodia.policies.rdt.robots import Convention
from embodia.policies.rdt.vision import PREPROCESSOR, Preprocessing
from embodia.policies.toolkit import write_json

_SIZES = TransformerSizes(hidden_size=96, depth=4, num_heads=3)
_TEXT_WIDTH = 32
_MOST_WORDS = 4096
_SIDE = 64
_PATCH = 8
_CONTENT_CHANNELS = 48
_FREQUENCIES = 4  # a patch's row and column each get a sine and a cosine of so many
_PLACE_AMPLITUDE = 4  # beside contents of deviation 1, so that the final LayerNorm keeps the place
_LEAST_DEVIATION = 0.05  # of a component, in the encoder's input units; fainter ones are mostly noise
_WINDOWS_FITTED = 256


def architecture(settings: RdtConfig, conventions: Sequence[Convention]) -> Architecture:
    """Return the sizes of a model for these robots. It has no place for a camera that none of them fills."""
    cameras = max([1, *(len(convention.cameras) for convention in conventions)])
    grid = PictureGrid(settings.history, cameras, (_SIDE // _PATCH) ** 2)
    return Architecture.of(_SIZES, settings.chunk, grid, _TEXT_WIDTH, vision_config().hidden_size)


def vision_config() -> Any:
    """Return the configuration of the vision encoder."""
    return SiglipVisionConfig(
        hidden_size=_CONTENT_CHANNELS + 4 * _FREQUENCIES,
        image_size=_SIDE,
        patch_size=_PATCH,
        num_hidden_layers=0,
        num_attention_heads=1,
        intermediate_size=1,
        vision_use_head=False,
    )


@torch.no_grad()
def write(folder: Path, arch: Architecture, data: Sequence[tuple[Windows, Convention]]) -> None:
    """Write the model for these data sets. The same data gives the same model."""
    with torch.random.fork_rng(devices=[]), quiet_transformers():
        torch.default_generator.manual_seed(0)
        weights.write(_network(arch).state_dict(), arch, folder)
        tasks = [task for windows, _ in data for task in windows.texts]
        _write_text_encoder(folder / TEXT.key, tasks)
        _write_vision_encoder(folder / VISION.key, data)


def _network(arch: Architecture) -> Rdt:
    network = Rdt(arch)
    for module in network.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            nn.init.zeros_(module.bias)
    nn.init.normal_(network.model.x_pos_embed, std=0.5)
    nn.init.zeros_(network.model.final_layer.ffn_final.fc2.weight)
    return network


def _write_text_encoder(folder: Path, tasks: Sequence[str]) -> None:
    """Write a random T5, whose tokens are the data's words, and letters for any other word."""
    words = list(dict.fromkeys(f"▁{word}" for task in tasks for word in task.split()))[:_MOST_WORDS]
    letters = string.ascii_letters + string.digits + string.punctuation
    pieces = dict.fromkeys(["<pad>", "</s>", "<unk>", "▁", *letters, *words])
    T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(folder)
    config = T5Config(
        vocab_size=len(pieces), d_model=_TEXT_WIDTH, d_kv=16, d_ff=_TEXT_WIDTH, num_layers=1, num_heads=2
    )
    T5EncoderModel(config).save_pretrained(folder)


def _write_vision_encoder(folder: Path, data: Sequence[tuple[Windows, Convention]]) -> None:
    preprocessing = Preprocessing(_SIDE)
    pictures = [
        preprocessing.view(window.pictures(camera)[-1:]).pictures
        for windows, convention in data
        for window in windows.spread(math.ceil(_WINDOWS_FITTED / len(data)))
        for camera in convention.cameras
        if camera
    ]
    encoder = SiglipVisionModel(vision_config())
    if pictures:
        pixels = torch.cat(pictures).permute(0, 3, 1, 2) / 127.5 - 1
        _fit(encoder.embeddings, F.unfold(pixels, _PATCH, stride=_PATCH).transpose(1, 2))
    encoder.save_pretrained(folder)
    values = {"image_processor_type": "SiglipImageProcessor", "size": {"height": _SIDE, "width": _SIDE}}
    write_json(folder / PREPROCESSOR, values)


def _fit(embeddings: Any, patches: Tensor) -> None:
    """Set the embedding to the whitened principal components of `patches`, [pictures, places, values]."""
    mean = patches.mean(dim=0)
    changes = (patches - mean).flatten(0, 1)
    variances, components = torch.linalg.eigh(changes.T @ changes / len(changes))  # the largest come last
    deviations = variances[-_CONTENT_CHANNELS:].clamp(min=_LEAST_DEVIATION**2).sqrt()
    projection = components[:, -_CONTENT_CHANNELS:] / deviations

    per_side = _SIDE // _PATCH
    places = torch.cartesian_prod(torch.arange(per_side), torch.arange(per_side))
    angles = (places[..., None] * torch.arange(1, _FREQUENCIES + 1) * math.pi / per_side).flatten(1)
    waves = _PLACE_AMPLITUDE * torch.cat([angles.sin(), angles.cos()], dim=1)

    kernel = embeddings.patch_embedding.weight
    kernel.copy_(F.pad(projection, (0, waves.shape[1])).T.reshape(kernel.shape))
    embeddings.patch_embedding.bias.zero_()
    embeddings.position_embedding.weight.copy_(torch.cat([-mean @ projection, waves], dim=1))
