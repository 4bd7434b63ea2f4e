"""A tiny GR00T N1.5 and its inputs, from formulas that the original code was given too.

This module imports nothing of Embodia, so that it loads beside the originals' pinned libraries.
"""

import json
import zlib

import numpy as np

TASKS = ("fold the towel", "Put Zoë's 12 pens in the cup, then stop.")
PICTURE = (90, 120)
_TRANSFORMER = {
    "num_attention_heads": 2,
    "dropout": 0.0,
    "final_dropout": True,
    "positional_embeddings": None,
}
MODEL = {
    "model_type": "gr00t_n1_5",
    "action_dim": 32,
    "action_horizon": 16,
    "backbone_cfg": {"select_layer": 2, "project_to_dim": None},
    "action_head_cfg": {
        "action_dim": 32,
        "action_horizon": 16,
        "max_state_dim": 64,
        "num_inference_timesteps": 4,
        "backbone_embedding_dim": 32,
        "input_embedding_dim": 24,
        "hidden_size": 20,
        "max_seq_len": 32,
        "num_target_vision_tokens": 3,
        "vl_self_attention_cfg": _TRANSFORMER | {"num_layers": 1, "attention_head_dim": 16},
        "diffusion_model_cfg": _TRANSFORMER
        | {"num_layers": 3, "attention_head_dim": 12, "cross_attention_dim": 32, "output_dim": 20}
        | {"norm_type": "ada_norm", "interleave_self_attention": True},
    },
}
_MERGES = ["t h", "th e", "Ġ the", "e r", "[ '", "' ]", ". '", "i m", "s t"]
_MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<IMG_CONTEXT>", "<img>", "</img>"]
ADDED_TOKENS = {marker: 256 + len(_MERGES) + number for number, marker in enumerate(_MARKERS)}
EAGLE = {
    "image_token_index": ADDED_TOKENS["<IMG_CONTEXT>"],
    "select_layer": -1,
    "use_pixel_shuffle": False,
    "mlp_connector_layers": 1,
    "vision_config": {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    | {"num_attention_heads": 2, "image_size": 224, "patch_size": 56},
    "text_config": {"model_type": "qwen3", "vocab_size": 272, "hidden_size": 32, "intermediate_size": 40}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rope_theta": 1000000},
}
_ROTATIONS = {"eef_rotation": "euler_angles_rpy", "eef_rotation_delta": "euler_angles_ypr"}
_QUATERNIONS = ("_quat", "_rotation_relative", "base_rotation")


def normal(name, *shape):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)


def weight(name, shape):
    """Values that keep activations near 1. Norms of 1 and biases of 0 would hide mistakes."""
    values = normal(name.replace("lm_head", "model.embed_tokens"), *shape)
    if len(shape) == 1 or name.endswith(".b"):
        return 0.2 * values + np.float32(name.endswith("weight"))
    return values / np.float32(np.sqrt(shape[1] if name.endswith(".W") else np.prod(shape[1:])))


def summary(name, values):
    """The length of a tensor, and its product with a random one, which any wrong value would change."""
    values = np.asarray(values, float)
    return [float(np.linalg.norm(values)), float((values * normal(f"probe {name}", *values.shape)).sum())]


def picture(name):
    return np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (*PICTURE, 3), np.uint8)


def noise(seed):
    """What a situation with this seed starts from at step 0."""
    return np.random.default_rng([seed, 0]).standard_normal((16, 32), np.float32)


def write_eagle(folder):
    from tokenizers.pre_tokenizers import ByteLevel

    folder.mkdir(parents=True, exist_ok=True)
    words = sorted(ByteLevel.alphabet()) + [merge.replace(" ", "") for merge in _MERGES]
    (folder / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *_MERGES, ""]), encoding="utf-8")
    (folder / "added_tokens.json").write_text(json.dumps(ADDED_TOKENS))
    (folder / "config.json").write_text(json.dumps(EAGLE))
    return folder


def rotation_type(key):
    return "quaternion" if key.endswith(_QUATERNIONS) else _ROTATIONS.get(key)


def size(key):
    return {"single_arm": 5, "gripper": 1}.get(key, 4 if rotation_type(key) == "quaternion" else 3)


def statistics(name, width):
    """The second column never varied."""
    centre = normal(f"centre {name}", width)
    half = (1 + normal(f"half {name}", width) ** 2) * (np.arange(width) != 1)
    ends = {"min": -1, "max": 1, "q01": -0.5, "q99": 0.5, "mean": 0.1}
    return {key: (centre + end * half).tolist() for key, end in ends.items()} | {"std": (half / 3).tolist()}


def metadata(videos, state, action, tag="new_embodiment"):
    """The contents of NVIDIA's experiment_cfg/metadata.json for these keys."""
    video = {"resolution": PICTURE[::-1], "channels": 3, "fps": 30}
    entry = {"embodiment_tag": tag, "statistics": {}, "modalities": {"video": dict.fromkeys(videos, video)}}
    for vector, keys in (("state", state), ("action", action)):
        entry["statistics"][vector] = {key: statistics(f"{vector}.{key}", size(key)) for key in keys}
        entry["modalities"][vector] = {
            key: {
                "absolute": True,
                "rotation_type": rotation_type(key),
                "shape": [size(key)],
                "continuous": True,
            }
            for key in keys
        }
    return {tag: entry}


def values(name, key, rows):
    """A robot's values for one key, [rows, size]."""
    drawn = normal(f"{name} {key}", rows, size(key))
    if rotation_type(key) == "quaternion":
        return drawn / np.linalg.norm(drawn, axis=1, keepdims=True)
    return 0.5 * drawn if rotation_type(key) else drawn


def arm(name, rows):
    """The values of an SO arm, [rows, 6]."""
    return np.concatenate([values(name, key, rows) for key in ("single_arm", "gripper")], axis=1)
