"""This module draws a video anew with Cosmos3's video transfer, from its edges and a text prompt.

diffusers' modular pipeline does the work. It would hold a whole video on the device, so it is given one chunk
at a time, each starting from the last frame of the one before, as its own loop over chunks does.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from embodia.datasets.episode import BadEpisode
from embodia.errors import InputError
from embodia.platform import devices
from embodia.platform.storage.files import read_json
from embodia.policies.cosmos3 import config, define
from embodia.policies.cosmos3.model.vae import PIXELS_PER_LATENT
from embodia.policies.cosmos3.transforms.canvas import Size, nearest_canvas
from embodia.schema import Schema

_INDEX = "model_index.json"
_SCHEDULER = "scheduler/scheduler_config.json"
MODEL_FILES = (*config.MODEL_FILES, _INDEX, _SCHEDULER)

type _Side = Annotated[int, Field(gt=0, le=8192, multiple_of=PIXELS_PER_LATENT)]


class TransferSettings(Schema):
    """These settings steer the sampling. Their defaults are NVIDIA's for edges."""

    sampling_steps: int = Field(35, ge=1, le=1000)
    """The sampler's steps for each chunk of the video."""
    guidance: float = Field(3.0, ge=1)
    """How closely the prompt is followed."""
    edge_guidance: float = Field(1.5, gt=0)
    """How closely the original's edges are followed."""
    edge_thresholds: tuple[int, int] = (100, 200)
    """The two thresholds of Canny's edge detector. Lower ones keep more of the scene."""
    shift: float = Field(10.0, gt=0)
    """How far the sampler's steps are moved towards more noise."""
    chunk_frames: int = Field(121, ge=5, le=16_385)
    """How many frames are drawn at once, rounded up to the form 4n + 1. Fewer take less memory."""
    canvas: tuple[_Side, _Side] | None = None
    """The height and width in pixels at which the model draws, in multiples of 16. By default it is the
    nearest size that NVIDIA trained on."""
    guardrail: bool = True
    """Whether NVIDIA's safety checker runs, if the model asks for it. It needs the package
    `cosmos_guardrail`, and the model's licence may require it. An episode that it refuses is set aside."""


def check_model(folder: Path, settings: TransferSettings) -> None:
    """Refuse a folder that is no whole Cosmos3, or whose safety checker is not installed."""
    from diffusers.utils import is_cosmos_guardrail_available

    define.check_model(folder)
    for name in (_INDEX, _SCHEDULER):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}. Download the whole model.")
    if _is_guarded(folder, settings) and not is_cosmos_guardrail_available():
        raise InputError(
            f"{folder} asks for NVIDIA's safety checker. Install it with `pip install cosmos_guardrail`, or, "
            "where the model's licence allows that, do without by --set guardrail=false."
        )


class Transfer:
    """This class holds Cosmos3 on one device, and draws videos with it."""

    def __init__(self, folder: Path, device: torch.device, settings: TransferSettings) -> None:
        self._settings = settings
        self._pipeline = _load(folder, device, settings)

    def draw(
        self, pictures: Iterable[np.ndarray], fps: float, prompt: str, negative_prompt: str, seed: int
    ) -> Iterator[np.ndarray]:
        """Yield a new picture of the same size for each of `pictures`, uint8 [height, width, 3]."""
        settings = self._settings
        per_latent = self._pipeline.vae_scale_factor_temporal
        chunk_frames = settings.chunk_frames + (1 - settings.chunk_frames) % per_latent
        generator = torch.Generator().manual_seed(seed)
        remaining = iter(pictures)
        edges: list[Tensor] = []  # of the frames that this chunk shares with the last: one, but at first none
        drawn: list[Tensor] = []  # those frames as they were drawn
        while chunk := list(islice(remaining, chunk_frames - len(drawn))):
            size = chunk[0].shape[0], chunk[0].shape[1]
            canvas = settings.canvas or nearest_canvas(size)
            edges += [_edges(picture, canvas, settings.edge_thresholds) for picture in chunk]
            video = self._draw_chunk(
                prompt=prompt,
                negative_prompt=negative_prompt,
                control_videos={"edge": edges},
                video=drawn or None,
                num_first_chunk_conditional_frames=len(drawn),
                num_video_frames_per_chunk=chunk_frames,
                height=canvas[0],
                width=canvas[1],
                fps=fps,
                generator=generator,
            )
            yield from (_resized(255 * frame, size) for frame in video[len(drawn) :])
            edges = edges[-1:]
            drawn = [video[-1].clone()]

    def _draw_chunk(self, **inputs: Any) -> Tensor:
        """Return one chunk, [frames, 3, *canvas] from 0 to 1."""
        try:
            video = self._pipeline(
                **inputs,
                num_inference_steps=self._settings.sampling_steps,
                guidance_scale=self._settings.guidance,
                control_guidance=self._settings.edge_guidance,
                output_type="pt",
                output="videos",
            )
        except torch.OutOfMemoryError as error:
            raise InputError(
                "The GPU's memory does not hold a chunk of the video. Lower chunk_frames or canvas by --set."
            ) from error
        except ValueError as error:  # diffusers has no class of its own for the safety checker's refusals
            if "unsafe text" in str(error):
                raise InputError("NVIDIA's safety checker refuses the prompt. Reword it.") from error
            if "unsafe content" in str(error):
                raise BadEpisode("NVIDIA's safety checker refuses its new pictures.") from error
            raise
        if not video.isfinite().all():
            raise BadEpisode("Cosmos3 drew values that are not numbers.")
        return video.cpu()


def _edges(picture: np.ndarray, canvas: Size, thresholds: tuple[int, int]) -> Tensor:
    """Return a picture's edges, [3, *canvas] from 0 to 1. It is resized first, as in NVIDIA's training."""
    resized = _resized(torch.tensor(picture).permute(2, 0, 1).float(), canvas)
    return (torch.from_numpy(cv2.Canny(resized, *thresholds)) / 255).expand(3, -1, -1)


def _resized(picture: Tensor, size: Size) -> np.ndarray:
    """Stretch [3, height, width] from 0 to 255 to uint8 [*size, 3]. Nothing is cropped, so nothing moves."""
    resized = F.interpolate(picture[None], size, mode="bicubic", antialias=True)[0]
    return resized.round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().numpy()


def _is_guarded(folder: Path, settings: TransferSettings) -> bool:
    return settings.guardrail and read_json(folder / _INDEX).get("enable_safety_checker", True)


def _load(folder: Path, device: torch.device, settings: TransferSettings) -> Any:
    """Build the pipeline from its parts. Its own loader would import the classes that the folder names."""
    from diffusers import AutoencoderKLWan, Cosmos3OmniBlocks, Cosmos3OmniTransformer, UniPCMultistepScheduler
    from transformers import AutoTokenizer

    blocks = Cosmos3OmniBlocks()
    _hide_progress_bars(blocks)
    pipeline = blocks.init_pipeline()
    weights = {"torch_dtype": devices.inference_dtype(device), "use_safetensors": True}
    try:
        pipeline.update_components(
            transformer=Cosmos3OmniTransformer.from_pretrained(folder / "transformer", **weights).to(device),
            vae=AutoencoderKLWan.from_pretrained(folder / "vae", **weights).to(device),
            text_tokenizer=AutoTokenizer.from_pretrained(folder / "text_tokenizer", trust_remote_code=False),
            scheduler=UniPCMultistepScheduler.from_config(
                read_json(folder / _SCHEDULER), flow_shift=settings.shift, use_karras_sigmas=False
            ),
        )
    except torch.OutOfMemoryError as error:
        raise InputError(f"{folder} does not fit into one GPU. Give a smaller model.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} cannot be loaded ({error}). Download it again.") from error
    if _is_guarded(folder, settings):
        pipeline.enable_safety_checker()
    else:
        pipeline.disable_safety_checker()
    return pipeline


def _hide_progress_bars(block: Any) -> None:
    """Hide the bar of each chunk's steps, which lies deeper than the pipeline's own switch reaches."""
    if hasattr(block, "set_progress_bar_config"):
        block.set_progress_bar_config(disable=True)
    for inner in block.sub_blocks.values():
        _hide_progress_bars(inner)
