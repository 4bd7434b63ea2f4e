"""LeRobot's policies at sizes that suit a test, with stand-ins for what they read from the hub."""

import functools

import numpy as np
import torch

from embodia.embodiment import Observation, Situation
from tests import robots

ROBOT = robots.DROID.model_copy(update={"cameras": robots.DROID.cameras[:2]})
SIZE = (48, 64)
_CHUNK = {"chunk_size": 4, "n_action_steps": 3}
_LAYERS = {"intermediate_size": 32, "num_hidden_layers": 2}

ACT = _CHUNK | {
    "pretrained_backbone_weights": None,
    "dim_model": 16,
    "n_heads": 2,
    "dim_feedforward": 32,
    "n_encoder_layers": 1,
    "n_vae_encoder_layers": 1,
    "dropout": 0.3,
}
DIFFUSION = {
    "pretrained_backbone_weights": None,
    "use_separate_rgb_encoder_per_camera": False,
    "horizon": 4,
    "n_action_steps": 3,
    "down_dims": [8, 16],
    "num_inference_steps": 3,
}


def job(run, data, name, config, **keys):
    """In `keys`, __ stands for a dot."""
    from embodia.datasets.dataset import Dataset
    from embodia.platform.config import settings
    from embodia.stages.train.stage import plan_job
    from embodia.training.recipe import Recipe

    keys = {
        "policy": {"type": "lerobot", "name": name, "config": config},
        "batch": 2,
        "steps": 2,
        "data": {"held_out": 0.25},
        "held_out_windows": 3,
        "optimizer": {"lr": 1e-4, "decay_steps": 10, "ema": False},
    } | keys
    recipe = settings.load("recipe", "act", Recipe, {key.replace("__", "."): v for key, v in keys.items()})
    run.mkdir(parents=True, exist_ok=True)
    return plan_job(recipe, [Dataset(path) for path in data], run)


def situation(seed, past=0):
    rng = np.random.default_rng(seed)
    history = [
        Observation(
            {camera.name: rng.integers(0, 256, (*SIZE, 3), np.uint8) for camera in ROBOT.cameras},
            rng.random(8, np.float32),
        )
        for _ in range(past + 1)
    ]
    return Situation(robots.TASKS[seed % 3], history, seed, step=5)


def as_lerobot_sees(observation):
    pictures = {
        f"observation.images.{name}": torch.tensor(picture).permute(2, 0, 1) / 255
        for name, picture in observation.pictures.items()
    }
    return pictures | {"observation.state": torch.tensor(observation.state)}


def _tokenizer(**named):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = dict.fromkeys(["<pad>", "<unk>", *named.values(), *" ".join(robots.TASKS).split()])
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", unk_token="<unk>", extra_special_tokens=named
    )


def smolvla(folder):
    import transformers as hf

    text = _LAYERS | {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    vision = _LAYERS | {"hidden_size": 16, "num_attention_heads": 1, "image_size": 32, "patch_size": 8}
    hf.SmolVLMConfig(
        text_config=text | {"model_type": "llama", "vocab_size": 64},
        vision_config=vision,
        pad_token_id=0,
        dtype="bfloat16",
    ).save_pretrained(folder)
    tokenizer = _tokenizer(
        fake_image_token="<fake>", global_image_token="<global>", image_token="<image>", video_token="<video>"
    )
    hf.SmolVLMProcessor(hf.SmolVLMImageProcessor(), tokenizer, hf.SmolVLMVideoProcessor()).save_pretrained(
        folder
    )
    sizes = {"resize_imgs_with_padding": [32, 32], "num_vlm_layers": 2, "expert_width_multiplier": 0.5}
    return _CHUNK | sizes | {"vlm_model_name": str(folder), "num_steps": 2}


def pi05(folder):
    _tokenizer().save_pretrained(folder)
    sizes = {"image_resolution": [28, 28], "tokenizer_max_length": 24, "num_inference_steps": 2}
    return _CHUNK | sizes | {"text_tokenizer_name": str(folder), "dtype": "bfloat16"}


def shrink_pi05(patch):
    """Its sizes are in its code, and no key reaches them. `patch` is a setattr."""
    from lerobot.policies.pi05 import modeling_pi05 as code

    def smaller(model, config):
        if hasattr(config, "vision_config"):
            config.vision_config.update(_LAYERS | {"hidden_size": 16, "num_attention_heads": 1})
            config.vision_config.projection_dim = 32
        config.get_text_config().vocab_size = 64
        return model(config=config)

    patch(code, "get_gemma_config", lambda _: code.GemmaConfig(32, 2, 32, 8, 1, 4))
    for name in ("PaliGemmaForConditionalGenerationWithPiGemma", "PiGemmaForCausalLM"):
        patch(code, name, functools.partial(smaller, getattr(code, name)))


def groot(folder):
    """Its processor's name on the hub is in its code, so `folder` must be the working directory."""
    import transformers as hf
    from lerobot.policies.groot.groot_n1_7 import GR00TN17, GR00TN17Config

    marks = ("image_token", "video_token", "vision_start_token", "vision_end_token")
    tokenizer = _tokenizer(**{mark: f"<{mark}>" for mark in marks})
    tokenizer.chat_template = (
        "{% for part in messages[0].content %}"
        "{{ part.text or '<vision_start_token><image_token><vision_end_token>' }}{% endfor %}"
    )
    pictures = hf.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 64**2, "longest_edge": 64**2})
    for part in (tokenizer, pictures, hf.Qwen3VLVideoProcessor()):
        part.save_pretrained(folder / "nvidia/Cosmos-Reason2-2B")
    text = _LAYERS | {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 32}
    hf.Qwen3VLConfig(
        text_config=text | {"vocab_size": 64, "rope_parameters": rope},
        vision_config=vision | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        tie_word_embeddings=True,
        **{f"{mark}_id": getattr(tokenizer, f"{mark}_id") for mark in marks},
    ).save_pretrained(folder / "backbone")
    blocks = {
        "num_layers": 2,
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "positional_embeddings": None,
    }
    config = GR00TN17Config(
        model_name=str(folder / "backbone"),
        select_layer=2,
        backbone_embedding_dim=32,
        hidden_size=16,
        input_embedding_dim=32,
        action_horizon=4,
        diffusion_model_cfg=blocks | {"output_dim": 16, "interleave_self_attention": True},
        vl_self_attention_cfg=blocks,
    )
    GR00TN17(config, load_backbone_weights=False).save_pretrained(folder / "groot")
    return _CHUNK | {"base_model_path": str(folder / "groot")}
