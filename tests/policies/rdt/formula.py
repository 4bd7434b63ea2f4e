"""Weights and inputs that follow from their names, so that the authors' code was given the same ones.

expected.json holds what that code made of them: thu-ml/RoboticsDiffusionTransformer at deb71d8, with its
pinned timm 1.0.3, diffusers 0.27.2 and transformers 4.41.0. This module imports only NumPy for its sake.
"""

import math
import zlib

import numpy as np

CHUNK = 4
SIGLIP = {
    "hidden_size": 12,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 30,
    "patch_size": 14,  # as in the real one, it does not divide the side
}
T5 = {
    "vocab_size": 8,
    "d_model": 20,
    "d_kv": 4,
    "d_ff": 16,
    "num_layers": 1,
    "num_heads": 2,
    "feed_forward_proj": "gated-gelu",
}
PIECES = ["<pad>", "</s>", "<unk>", "▁", "▁fold", "▁the", "▁towel", "▁close"]
# Each has a seed, a step, its instruction with those tokens, and the cameras' heights and widths.
SITUATIONS = [
    (
        3,
        7,
        "fold the towel",
        [4, 5, 6, 1],
        {"cam_high": (35, 50), "cam_left_wrist": (41, 24), "cam_right_wrist": (16, 16)},
    ),
    (4, 0, "close", [7, 1], {"cam_high": (35, 50), "cam_left_wrist": (41, 24), "cam_right_wrist": (16, 16)}),
    (5, 2, "close the towel", [7, 5, 6, 1], {"cam_right_wrist": (24, 33)}),
]


def normal(name, *shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)


def weight(name, shape):
    values = normal(name, *shape)
    if "pos_embed" in name:
        return 0.5 * values
    if len(shape) > 1:
        return values / np.float32(math.sqrt(math.prod(shape[1:])))
    return 0.2 * values + np.float32(name.endswith("weight"))


def picture(name, size):
    return np.random.RandomState(zlib.crc32(name.encode())).randint(0, 256, (*size, 3)).astype(np.uint8)


def batch():
    """Three samples. The last has a short text, and its rate and its mask are hidden."""
    slot_mask = (normal("mask", 3, 128) > 0.8).astype(np.float32)
    slot_mask[2] = 0
    return {
        "text": normal("text", 3, 5, T5["d_model"]),
        "text_mask": np.arange(5) < np.array([[5], [3], [1]]),
        "pictures": normal("pictures", 3, 2 * 3 * 4, SIGLIP["hidden_size"]),
        "state": normal("state", 3, 128),
        "slot_mask": slot_mask,
        "rate": np.array([25, 12.5, 0], np.float32),
        "actions": normal("actions", 3, CHUNK, 128),
        "noise": normal("noise", 3, CHUNK, 128),
        "levels": np.array([3, 500, 999]),
    }


def summary(name, gradient):
    """A gradient's norm, and its product with a random direction of length 1."""
    direction = normal(f"direction {name}", gradient.size).astype(float)
    values = gradient.ravel().astype(float)
    return [float(np.linalg.norm(values)), float(values @ direction / np.linalg.norm(direction))]
