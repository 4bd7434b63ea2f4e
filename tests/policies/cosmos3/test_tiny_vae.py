"""The trained encoder of the tiny model keeps where things are."""

import numpy as np
import pytest
import torch

from embodia.policies.cosmos3 import tiny, tiny_vae
from embodia.policies.cosmos3.model.vae import VideoEncoder, load_autoencoder


def scenes(count):
    """Draw clips of a small red square on a noisy table, and return them with the square's corners."""
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 27, (count, 2))
    clips = rng.integers(110, 170, (count, 5, 3, 32, 32), dtype=np.uint8)
    for clip, (top, left) in zip(clips, corners, strict=True):
        clip[:, :, top : top + 5, left : left + 5] = np.array([200, 0, 0])[:, None, None]
    return torch.from_numpy(clips), corners


def test_crops_are_the_frames_of_two_latents_and_no_larger_than_64_pixels():
    clips = [torch.zeros(17, 3, 96, 160, dtype=torch.uint8), torch.zeros(5, 3, 32, 80, dtype=torch.uint8)]
    assert [crop.shape for crop in tiny_vae.crops(clips)] == [(5, 3, 64, 64), (5, 3, 32, 64)]


@pytest.mark.slow
def test_a_linear_probe_finds_an_object_far_better_than_in_random_latents(tmp_path):
    clips, corners = scenes(1000)
    errors = {}
    for name, crops in (("random", []), ("trained", tiny_vae.crops(clips[:500]))):
        tiny.write(tmp_path / name, tiny.make_tokenizer(["push"]), list(clips[:64]), crops=crops)
        latents = VideoEncoder(load_autoencoder(tmp_path / name))(clips[:, :1]).flatten(1).numpy()
        features = np.column_stack([latents, np.ones(len(latents))])
        weights, *_ = np.linalg.lstsq(features[:900], corners[:900])
        errors[name] = np.median(np.linalg.norm(features[900:] @ weights - corners[900:], axis=1))
    assert errors["trained"] < errors["random"] / 2
