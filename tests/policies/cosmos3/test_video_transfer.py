"""diffusers' transfer of a whole video in one call is the judge of ours, which goes chunk by chunk."""

import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from diffusers import Cosmos3OmniModularPipeline, UniPCMultistepScheduler
from PIL import Image

from embodia.datasets.episode import BadEpisode
from embodia.errors import InputError
from embodia.platform import devices
from embodia.policies import video_transfer
from embodia.policies.video_transfer import Transfer, TransferSettings

CANVAS = (32, 48)
SETTINGS = TransferSettings(sampling_steps=2, chunk_frames=5, canvas=CANVAS)


@pytest.fixture(scope="module")
def transfer(models):
    return Transfer(models["qwen"], torch.device("cpu"), SETTINGS)


def moving_square(frames, size=CANVAS):
    pictures = np.full((frames, *size, 3), 30, np.uint8)
    for frame, picture in enumerate(pictures):
        picture[8:20, 2 * frame : 2 * frame + 12] = 220, 180, 40
    return pictures


def drawn(transfer, pictures, prompt="a steel table"):
    return np.array(list(transfer.draw(pictures, 15, prompt, "blurred", seed=3)))


def test_three_chunks_match_diffusers(models, transfer):
    pictures = moving_square(11)
    pipeline = Cosmos3OmniModularPipeline(pretrained_model_name_or_path=str(models["qwen"]))
    pipeline.load_components(["transformer", "vae", "text_tokenizer", "scheduler"])
    pipeline.scheduler = UniPCMultistepScheduler.from_config(
        pipeline.scheduler.config, flow_shift=10.0, use_karras_sigmas=False
    )
    expected = pipeline(
        prompt="a steel table",
        negative_prompt="blurred",
        control_videos={
            "edge": [Image.fromarray(cv2.Canny(one, 100, 200)).convert("RGB") for one in pictures]
        },
        num_video_frames_per_chunk=5,
        height=CANVAS[0],
        width=CANVAS[1],
        fps=15,
        num_inference_steps=2,
        guidance_scale=3.0,
        control_guidance=1.5,
        generator=torch.Generator().manual_seed(3),
        output="videos",
    )
    ours = drawn(transfer, pictures).astype(int)
    differences = np.abs(ours - np.array(expected))
    assert differences.max() <= 1 and differences.mean() < 1e-3
    # Both inputs matter, so the match is no accident.
    assert np.abs(ours[:5] - drawn(transfer, pictures[::-1][:5])).mean() > 0.1
    assert np.abs(ours[:5] - drawn(transfer, pictures[:5], "a lawn")).mean() > 0.1


@pytest.mark.parametrize(("frames", "size"), [(1, (21, 35)), (2, (50, 14)), (6, (37, 90))])
def test_any_size_and_length_comes_back(transfer, frames, size):
    pictures = moving_square(frames, size)
    ours = drawn(transfer, pictures)
    assert (ours.shape, ours.dtype) == (pictures.shape, np.uint8)


def test_two_chunks_are_much_the_same_in_a_gpus_precision(models, transfer, monkeypatch):
    monkeypatch.setattr(devices, "inference_dtype", lambda _: torch.bfloat16)
    rounded = Transfer(models["qwen"], torch.device("cpu"), SETTINGS)
    pictures = moving_square(6)
    assert 0 < np.abs(drawn(rounded, pictures).astype(int) - drawn(transfer, pictures)).mean() < 5


def test_the_safety_checker_runs_if_the_model_asks_for_it(models, tmp_path, monkeypatch):
    folder = shutil.copytree(models["qwen"], tmp_path / "model")
    index = json.loads((folder / "model_index.json").read_text())
    del index["enable_safety_checker"]
    (folder / "model_index.json").write_text(json.dumps(index))
    monkeypatch.setattr("diffusers.utils.is_cosmos_guardrail_available", lambda: False)
    with pytest.raises(InputError, match="pip install cosmos_guardrail"):
        video_transfer.check_model(folder, SETTINGS)
    video_transfer.check_model(folder, SETTINGS.model_copy(update={"guardrail": False}))

    class Checker(torch.nn.Module):
        def check_text_safety(self, prompt):
            return prompt != "refused"

        def check_video_safety(self, frames):
            return None

    monkeypatch.setattr("diffusers.modular_pipelines.cosmos.modular_pipeline.CosmosSafetyChecker", Checker)
    guarded = Transfer(folder, torch.device("cpu"), SETTINGS)
    with pytest.raises(InputError, match="refuses the prompt"):
        drawn(guarded, moving_square(1), "refused")
    with pytest.raises(BadEpisode, match="refuses its new pictures"):
        drawn(guarded, moving_square(1))
