"""Our forward pass beside diffusers', on the same weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from embodia.platform.storage.files import read_json
from embodia.policies.cosmos3.define import check_model
from embodia.policies.cosmos3.model.architecture import CONFIG
from embodia.policies.cosmos3.model.generator import FRAMES_PER_LATENT, Clips, Generator
from embodia.policies.cosmos3.model.reasoner import Prompt, Reasoner
from embodia.policies.cosmos3.model.vae import VideoEncoder, load_autoencoder
from embodia.policies.cosmos3.model.weights import Weights
from embodia.policies.cosmos3.transforms.prompt import PromptForm, Tokenizer, framing


def diffusers_velocity(transformer: Any, clips: Clips, i: int, prompt: Prompt) -> tuple[Tensor, Tensor]:
    """What `Cosmos3OmniTransformer` predicts for sample `i`, with positions from diffusers' pipeline."""
    from diffusers.pipelines.cosmos import pipeline_cosmos3_omni as pipeline

    config, video, rows, device = transformer.config, clips.video[i], clips.rows[i], clips.video.device
    grid = (video.shape[1], *(-(-side // config.latent_patch_size) for side in video.shape[2:]))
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
    indexes = torch.arange(len(prompt) + grid[0] * grid[1] * grid[2] + len(rows), device=device)
    text_at, video_at, rows_at = indexes.split(
        [len(prompt), len(indexes) - len(prompt) - len(rows), len(rows)]
    )

    def segment(
        kind: str, tokens: Tensor, shape: Sequence[int], at: Tensor, noised: Tensor
    ) -> dict[str, Any]:
        predicted = at.view(shape[0], -1)[noised].flatten()
        return {
            f"{kind}_tokens": [tokens],
            f"{kind}_token_shapes": [shape],
            f"{kind}_sequence_indexes": at,
            f"{kind}_mse_loss_indexes": predicted,
            f"{kind}_timesteps": clips.timestep[i].expand(len(predicted)),
            f"{kind}_noisy_frame_indexes": [noised.nonzero()[:, 0]],
        }

    inputs = segment("vision", video[None], grid, video_at, clips.noised_frames[i])
    if len(rows):
        per_row = {"temporal_compression_factor": 1, "start_frame_offset": int(not clips.state_row)}
        positions.append(pipeline.get_3d_mrope_ids_vae_tokens(len(rows), 1, 1, **timing, **per_row)[0])
        inputs |= segment("action", rows, (len(rows), 1, 1), rows_at, clips.noised_rows[i])
        inputs["action_domain_ids"] = [torch.tensor(clips.domain, device=device)]
    output = transformer(
        input_ids=torch.tensor(prompt, device=device),
        text_indexes=text_at,
        position_ids=torch.cat(positions, dim=1).to(device),
        und_len=len(prompt),
        sequence_length=len(indexes),
        **inputs,
    )
    return output.sample[0][0], output.action[0] if len(rows) else rows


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
    arch, random = reasoner.arch, torch.Generator().manual_seed(0)
    form = PromptForm("json", framing(["wrist", "exterior", "exterior"]), (544, 736), fps=15, chunk=8, rows=9)
    prompts = [Tokenizer(folder).encode(form(caption, 0)) for caption in ("Put the cup in the sink", "")]
    clips = Clips(
        video=torch.randn(2, arch.latent_channel, 3, 5, 6, generator=random).to(device),
        rows=torch.randn(2, 9, arch.action_dim, generator=random).to(device),
        noised_frames=(torch.arange(3, device=device) > 0).expand(2, -1),
        noised_rows=(torch.arange(9, device=device) > 0).expand(2, -1),
        timestep=torch.tensor([833.0, 120.5], device=device),
        text=reasoner(prompts),
        fps=15,
        domain=8,
        state_row=True,
    )
    return clips, prompts


@torch.no_grad()
@without_tf32()
def compare(folder: Path, device: torch.device) -> dict[str, float]:
    """The largest difference in each output, over its largest value. It runs in fp32, a layer at a time."""
    from diffusers import Cosmos3OmniTransformer

    arch, weights, random = check_model(folder), Weights(folder), torch.Generator().manual_seed(0)
    with torch.device("meta"):
        reasoner, generator = Reasoner(arch), Generator(arch)
        theirs = Cosmos3OmniTransformer.from_config(read_json(folder / CONFIG))
    theirs.rotary_emb = type(theirs.rotary_emb)(arch.head_dim, arch.rope_theta, arch.rope_axes_dim).to(device)
    for model in (reasoner, generator, theirs):
        load_while_running(model, weights, device)

    clips, prompts = example(folder, reasoner, device)
    video, rows = generator([clips])[0]
    expected = [diffusers_velocity(theirs, clips, i, prompt) for i, prompt in enumerate(prompts)]
    their_video, their_rows = map(torch.stack, zip(*expected, strict=True))

    pictures = torch.randint(256, (1, 9, 3, 64, 96), generator=random, dtype=torch.uint8).to(device)
    vae = load_autoencoder(folder).to(device)
    their_latents = vae.encode(pictures.transpose(1, 2) / 127.5 - 1).latent_dist.mode()
    encoder = VideoEncoder(vae).to(device)
    latents = encoder(pictures) * encoder.std + encoder.mean
    pairs = {
        "video": (video, their_video),
        "actions": (rows, their_rows),
        "latents": (latents, their_latents),
    }
    return {
        name: ((ours - right).abs().max() / right.abs().max()).item() for name, (ours, right) in pairs.items()
    }


def load_while_running(model: Any, weights: Weights, device: torch.device) -> None:
    """Load each layer in fp32 only while it runs, so that any machine can hold Super."""

    def load(module: nn.Module, prefix: str, names: Sequence[str]) -> None:
        tensors = {name: weights.read(prefix + name).to(device, torch.float32) for name in names}
        module.load_state_dict(tensors, strict=False, assign=True)

    unused = ("layers.", "lm_head.", "audio_")
    load(model, "", [name for name in model.state_dict() if not name.startswith(unused)])
    for number, layer in enumerate(model.layers):
        layer.register_forward_pre_hook(lambda m, _, n=number: load(m, f"layers.{n}.", list(m.state_dict())))
        layer.register_forward_hook(_unload)


def _unload(module: nn.Module, *_: Any) -> None:
    module.to("meta")
