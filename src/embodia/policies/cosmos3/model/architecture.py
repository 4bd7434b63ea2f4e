"""This module reads the transformer's sizes and variant from diffusers' `transformer/config.json`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from embodia.errors import InputError
from embodia.platform.storage.files import read_json

CONFIG = "transformer/config.json"

# Relatives of Cosmos3 exist with other values, and they need other mathematics.
_REQUIRED = {
    "_class_name": "Cosmos3OmniTransformer",
    "attention_bias": False,
    "enable_fps_modulation": True,
    "joint_attn_implementation": "two_way",
    "quantization_config": None,
    "unified_3d_mrope_reset_spatial_ids": True,
    "video_temporal_causal": False,
}


@dataclass(frozen=True)
class Architecture:
    """An architecture holds the sizes that the reasoner and the generator share.

    The names and the defaults are diffusers', and the defaults describe Cosmos3 Nano.
    """

    hidden_size: int = 4096
    intermediate_size: int = 12288
    num_hidden_layers: int = 36
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 151936
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    qk_norm_for_text: bool = True
    use_und_k_norm_for_gen: bool = False  # whether the generator normalises the prompt's keys, as on Edge
    rope_theta: float = 5e6
    rope_axes_dim: tuple[int, ...] = (24, 20, 20)  # how many frequencies read time, y and x
    latent_channel: int = 48
    latent_patch_size: int = 2
    action_dim: int = 64
    num_embodiment_domains: int = 32
    base_fps: float = 24
    timestep_scale: float = 0.001
    unified_3d_mrope_temporal_modality_margin: int = 15000  # in time, between the prompt and the video
    sound_gen: bool = False
    sound_dim: int = 64

    @property
    def query_size(self) -> int:
        """The width of all query heads together. On Super it differs from `hidden_size`."""
        return self.num_attention_heads * self.head_dim

    @property
    def key_size(self) -> int:
        """The width of all key heads together, and that of all value heads."""
        return self.num_key_value_heads * self.head_dim

    @property
    def gated(self) -> bool:
        """Whether the MLP is a SwiGLU, as in Qwen3-VL. Edge's backbone, Nemotron, has a squared ReLU."""
        return self.hidden_act == "silu"

    @property
    def unused_parameters(self) -> int:
        """The number of parameters in the text and sound heads, which a policy never loads."""
        count = (self.vocab_size + 1) * self.hidden_size
        if self.sound_gen:
            count += (2 * self.sound_dim + 2) * self.hidden_size + self.sound_dim
        return count

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the architecture of a diffusers folder. Raise `InputError` for an unsupported variant."""
        path = folder / CONFIG
        if not path.is_file():
            raise InputError(f"{folder} has no {CONFIG}. Give a Cosmos3 folder in diffusers' layout.")
        config = read_json(path)
        _refuse_variants(path, config)
        axes = config.get("rope_axes_dim") or (config.get("rope_scaling") or {}).get("mrope_section")
        config["rope_axes_dim"] = tuple(axes) if axes else axes
        given = [field.name for field in fields(cls) if config.get(field.name) is not None]
        return cls(**{name: config[name] for name in given})


# These are NVIDIA's three sizes, so that a job can be planned before its model is downloaded.
PUBLISHED = {
    "Edge": Architecture(
        hidden_size=2048,
        intermediate_size=9216,
        num_hidden_layers=28,
        num_attention_heads=16,
        vocab_size=131072,
        hidden_act="relu2",
        rms_norm_eps=1e-5,
        rope_theta=1e8,
        qk_norm_for_text=False,
        use_und_k_norm_for_gen=True,
    ),
    "Nano": Architecture(sound_gen=True),
    "Super": Architecture(
        hidden_size=5120,
        intermediate_size=25600,
        num_hidden_layers=64,
        num_attention_heads=64,
        sound_gen=True,
    ),
}


def _refuse_variants(path: Path, config: dict[str, Any]) -> None:
    unsupported = [key for key, value in _REQUIRED.items() if config.get(key, value) not in (value, None)]
    if config.get("hidden_act", "silu") not in ("silu", "relu2"):
        unsupported.append("hidden_act")
    if not config.get("action_gen"):
        unsupported.append("action_gen")
    if unsupported:
        raise InputError(
            f"{path} has {unsupported[0]} = {config.get(unsupported[0])}, a variant that is not supported. "
            "Use Cosmos3 Edge, Nano or Super, unquantised and with action heads."
        )
