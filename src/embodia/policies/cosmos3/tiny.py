"""This module makes a Cosmos3 small enough for a laptop, in a folder like NVIDIA's, with random weights."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.policies.captions import captions
from embodia.policies.cosmos3 import tiny_vae
from embodia.policies.cosmos3.model.vae import VideoEncoder
from embodia.policies.cosmos3.transforms.prompt import START_OF_GENERATION
from embodia.policies.cosmos3.transforms.transform import Transform

WITH_TRAINED_VAE = "tiny-trained-vae"
NAMES = ("tiny", WITH_TRAINED_VAE)
TRANSFORMER: dict[str, Any] = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_axes_dim": [6, 5, 5],
    "rope_theta": 100.0,  # a canvas of a few patches needs short wavelengths to tell them apart
    "action_gen": True,
    "action_dim": 64,
}
VAE: dict[str, Any] = {
    "base_dim": 8,
    "decoder_base_dim": 8,
    "z_dim": 48,
    "num_res_blocks": 1,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
    "latents_mean": [0.0] * 48,
    "latents_std": [1.0] * 48,
}
VOCABULARY = 1024  # at most
_CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{{ turn.content[0].text }}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_COLOURS = 3
_CLIPS_FOR_STATISTICS = 64
_TASKS_FOR_VOCABULARY = 1000


def make(
    name: str, folder: Path, data: Sequence[Windows], transforms: Mapping[Embodiment, Transform]
) -> None:
    """Write the tiny model of that `name`, so that it suits the data.

    Its vocabulary is fitted to the data's prompts, its latents are normalised on the data's pictures, and its
    action heads are wide enough for every robot.
    """
    prompts = []
    clips: list[Tensor] = []
    crops: list[Tensor] = []
    for windows in data:
        transform = transforms[windows.dataset.embodiment.unoriented]
        _check_memory(windows, transform)
        tasks = windows.texts[:_TASKS_FOR_VOCABULARY]
        prompts += [transform.prompt(caption, 0) for task in tasks for caption in captions(task)]
        clips += _clips(windows, transform, _CLIPS_FOR_STATISTICS)
        if name == WITH_TRAINED_VAE:
            crops += tiny_vae.crops(_clips(windows, transform, tiny_vae.CLIPS))
    channels_needed = [transform.channels_needed for transform in transforms.values()]
    action_dim = max(TRANSFORMER["action_dim"], *channels_needed)
    write(folder, make_tokenizer(prompts), clips, transformer={"action_dim": action_dim}, crops=crops)


def _clips(windows: Windows, transform: Transform, count: int) -> Iterator[Tensor]:
    """Yield the canvases of windows from all over a data set, each uint8 [frames, 3, height, width]."""
    for window in windows.spread(count):
        pictures = [torch.from_numpy(window.pictures(camera)) for camera in transform.config.cameras]
        yield transform.draw(pictures or transform.blank(transform.chunk + 1))


def _check_memory(windows: Windows, transform: Transform) -> None:
    """Refuse clips that this machine cannot hold. The model is made before a job's memory is planned."""
    view_pixels = len(transform.config.cameras) * math.prod(transform.config.view_size)
    as_bytes = min(len(windows), _CLIPS_FOR_STATISTICS) * transform.pixels_per_clip
    as_floats = max(transform.pixels_per_clip, (transform.chunk + 1) * view_pixels)  # one clip at a time
    needed = _COLOURS * (as_bytes + torch.float32.itemsize * as_floats)
    present = psutil.virtual_memory().total + psutil.swap_memory().total
    if needed > present:
        raise InputError(
            f"Fitting the tiny model to {windows.dataset.name} takes over {needed / 2**30:,.0f} GiB, and "
            f"this machine has {present / 2**30:,.0f}. Lower policy.chunk, or the canvas or the view_size."
        )


def write(
    folder: Path,
    tokenizer: Any,
    clips: Sequence[Tensor] = (),
    transformer: Mapping[str, Any] | None = None,
    vae: Mapping[str, Any] | None = None,
    crops: Sequence[Tensor] = (),
) -> None:
    """Write a diffusers folder with random weights, which are the same each time.

    The latents are normalised on `clips`, each uint8 [frames, 3, height, width]. The keys of `transformer`
    and `vae` override the tiny sizes. If there are `crops`, the VAE's encoder is trained on them.
    """
    from diffusers import (
        AutoencoderKLWan,
        Cosmos3OmniPipeline,
        Cosmos3OmniTransformer,
        UniPCMultistepScheduler,
    )

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = Cosmos3OmniTransformer(
            **{"vocab_size": len(tokenizer), **TRANSFORMER, **(transformer or {})}
        )
        autoencoder = AutoencoderKLWan(**{**VAE, **(vae or {})})
    for module in autoencoder.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d) and module.bias is not None:
            torch.nn.init.zeros_(module.bias)  # in so narrow a network, random biases drown the picture
    if crops:
        tiny_vae.train_encoder(autoencoder, crops)
    if clips:
        _normalise_latents(autoencoder, clips)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipeline = Cosmos3OmniPipeline(network, tokenizer, autoencoder, scheduler, enable_safety_checker=False)
    pipeline.save_pretrained(folder)


def _normalise_latents(autoencoder: Any, clips: Sequence[Tensor]) -> None:
    """Give the clips' latents a mean of 0 and a deviation of 1 in every channel.

    Random channels mostly repeat one another, so the encoder's last layer also gets a ZCA whitening.
    """
    encoder = VideoEncoder(copy.deepcopy(autoencoder))
    latents = torch.cat([encoder(clip[None])[0].flatten(1) for clip in clips], dim=1)  # [channels, cells]
    variances, directions = torch.linalg.eigh(latents.cov())
    floor = 1e-3 * variances.max() + 1e-8  # what lies below it is the video codec's noise
    whiten = directions * (variances + floor).rsqrt() @ directions.T
    mean_weights = autoencoder.quant_conv.weight.data[: len(whiten), :, 0, 0, 0]
    mean_weights.copy_(whiten @ mean_weights)
    std, mean = torch.std_mean(whiten @ latents, dim=1)
    autoencoder.register_to_config(latents_mean=mean.tolist(), latents_std=std.clamp(min=1e-3).tolist())


def make_tokenizer(texts: Iterable[str], longest_token: int = 64) -> Any:
    """Train a byte-level BPE tokenizer, which takes any text, and needs few tokens for one like `texts`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        max_token_length=longest_token,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", START_OF_GENERATION],
        show_progress=False,
    )
    bpe.train_from_iterator(["user\n", "assistant\n", *texts], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=_CHAT_TEMPLATE
    )
