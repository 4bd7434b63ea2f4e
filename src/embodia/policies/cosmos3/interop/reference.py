"""This module compares our forward pass with diffusers', on the same weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from embodia.arithmetic import ceil_div
from embodia.platform.storage.files import read_json
from embodia.policies.cosmos3.define import DROID_DOMAIN, check_model
from embodia.policies.cosmos3.model.architecture import CONFIG
from embodia.policies.cosmos3.model.generator import Generator
from embodia.policies.cosmos3.model.layout import FRAMES_PER_LATENT, Clips
from embodia.policies.cosmos3.model.reasoner import Prompt, Reasoner
from embodia.policies.cosmos3.model.vae import VideoEncoder, load_autoencoder
from embodia.policies.cosmos3.model.weights import Weights
from embodia.policies.cosmos3.transforms.prompt import PromptForm, Tokenizer, framing


def diffusers_velocity(transformer: Any, clips: Clips, index: int, prompt: Prompt) -> tuple[Tensor, Tensor]:
    """Return the velocities that `Cosmos3OmniTransformer` predicts for one sample's video and rows.

    The positions come from diffusers' pipeline, so that the result owes nothing to our code.
    """
    from diffusers.pipelines.cosmos import pipeline_cosmos3_omni as pipeline

    config = transformer.config
    device = clips.video.device
    video = clips.video[index]
    rows = clips.rows[index]
    _, frames, height, width = video.shape
    grid = (frames, ceil_div(height, config.latent_patch_size), ceil_div(width, config.latent_patch_size))
    timing = {
        "temporal_offset": len(prompt) + config.unified_3d_mrope_temporal_modality_margin,
        "fps": clips.fps,
        "base_fps": config.base_fps,
        "base_temporal_compression_factor": FRAMES_PER_LATENT,
    }
    positions = [
        pipeline.get_3d_mrope_ids_text_tokens(len(prompt), 0, use_float_positions=True)[0],
        pipeline.get_3d_mrope_ids_vae_tokens(*grid, **timing)[0],
    ]
    lengths = [len(prompt), grid[0] * grid[1] * grid[2], len(rows)]
    text_indexes, video_indexes, row_indexes = torch.arange(sum(lengths), device=device).split(lengths)

    def modality_inputs(
        modality: str, tokens: Tensor, shape: Sequence[int], indexes: Tensor, noised: Tensor
    ) -> dict[str, Any]:
        predicted = indexes.view(shape[0], -1)[noised].flatten()
        return {
            f"{modality}_tokens": [tokens],
            f"{modality}_token_shapes": [shape],
            f"{modality}_sequence_indexes": indexes,
            f"{modality}_mse_loss_indexes": predicted,
            f"{modality}_timesteps": clips.timestep[index].expand(len(predicted)),
            f"{modality}_noisy_frame_indexes": [noised.nonzero()[:, 0]],
        }

    inputs = modality_inputs("vision", video[None], grid, video_indexes, clips.noised_frames[index])
    if len(rows):
        per_row = {"temporal_compression_factor": 1, "start_frame_offset": 0 if clips.state_row else 1}
        positions.append(pipeline.get_3d_mrope_ids_vae_tokens(len(rows), 1, 1, **timing, **per_row)[0])
        inputs |= modality_inputs("action", rows, (len(rows), 1, 1), row_indexes, clips.noised_rows[index])
        inputs["action_domain_ids"] = [torch.tensor(clips.domain, device=device)]
    output = transformer(
        input_ids=torch.tensor(prompt, device=device),
        text_indexes=text_indexes,
        position_ids=torch.cat(positions, dim=1).to(device),
        und_len=len(prompt),
        sequence_length=sum(lengths),
        **inputs,
    )
    row_velocity = output.action[0] if len(rows) else rows
    return output.sample[0][0], row_velocity


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make fp32 products and convolutions exact. cuDNN and NVIDIA's images would use TF32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


def example(folder: Path, reasoner: Reasoner, device: torch.device) -> tuple[Clips, list[Prompt]]:
    """Return two small random samples, and their prompts, which differ in length."""
    arch = reasoner.arch
    rng = torch.Generator().manual_seed(0)
    frames = 3
    rows = 9
    fps = 15
    form = PromptForm("json", framing(["wrist", "exterior", "exterior"]), (544, 736), fps, rows - 1, rows)
    prompts = [Tokenizer(folder).encode(form(caption, 0)) for caption in ("Put the cup in the sink", "")]
    clips = Clips(
        video=torch.randn(2, arch.latent_channel, frames, 5, 6, generator=rng).to(device),
        rows=torch.randn(2, rows, arch.action_dim, generator=rng).to(device),
        noised_frames=(torch.arange(frames, device=device) > 0).expand(2, -1),
        noised_rows=(torch.arange(rows, device=device) > 0).expand(2, -1),
        timestep=torch.tensor([833.0, 120.5], device=device),
        text=reasoner(prompts),
        fps=fps,
        domain=DROID_DOMAIN,
        state_row=True,
    )
    return clips, prompts


@torch.no_grad()
@without_tf32()
def compare(folder: Path, device: torch.device) -> dict[str, float]:
    """Return how far our "video", "actions" and "latents" are from diffusers'.

    Each figure is the largest difference over the largest value. The models run in fp32, a layer at a time.
    """
    from diffusers import Cosmos3OmniTransformer

    arch = check_model(folder)
    weights = Weights(folder)
    with torch.device("meta"):
        reasoner = Reasoner(arch)
        generator = Generator(arch)
        theirs = Cosmos3OmniTransformer.from_config(read_json(folder / CONFIG))
    # No checkpoint holds the rotary frequencies, so they must be built again outside the meta device.
    theirs.rotary_emb = type(theirs.rotary_emb)(arch.head_dim, arch.rope_theta, arch.rope_axes_dim).to(device)
    for model in (reasoner, generator, theirs):
        load_while_running(model, weights, device)

    clips, prompts = example(folder, reasoner, device)
    video, rows = generator([clips])[0]
    expected = [diffusers_velocity(theirs, clips, index, prompt) for index, prompt in enumerate(prompts)]
    their_video, their_rows = map(torch.stack, zip(*expected, strict=True))
    return {
        "video": _relative_difference(video, their_video),
        "actions": _relative_difference(rows, their_rows),
        "latents": _compare_latents(folder, device),
    }


def _compare_latents(folder: Path, device: torch.device) -> float:
    rng = torch.Generator().manual_seed(0)
    pictures = torch.randint(256, (1, 9, 3, 64, 96), generator=rng, dtype=torch.uint8).to(device)
    vae = load_autoencoder(folder).to(device)
    # diffusers goes first, because our encoder takes the VAE over.
    expected = vae.encode(pictures.transpose(1, 2) / 127.5 - 1).latent_dist.mode()
    encoder = VideoEncoder(vae).to(device)
    return _relative_difference(encoder(pictures) * encoder.std + encoder.mean, expected)


def _relative_difference(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def load_while_running(model: Any, weights: Weights, device: torch.device) -> None:
    """Load each layer in fp32 only while it runs, so that any machine can hold Super."""

    def load(module: nn.Module, prefix: str, names: Sequence[str]) -> None:
        tensors = {name: weights.read(prefix + name).to(device, torch.float32) for name in names}
        module.load_state_dict(tensors, strict=False, assign=True)

    def load_layer(number: int, layer: nn.Module, _: Any) -> None:
        load(layer, f"layers.{number}.", list(layer.state_dict()))

    later_or_never = ("layers.", "lm_head.", "audio_")
    load(model, "", [name for name in model.state_dict() if not name.startswith(later_or_never)])
    for number, layer in enumerate(model.layers):
        layer.register_forward_pre_hook(partial(load_layer, number))
        layer.register_forward_hook(_unload)


def _unload(module: nn.Module, *_: Any) -> None:
    module.to("meta")
