"""This module holds the sizes of GR00T N1.5, under the names that its two configuration files use.

The model's own config.json describes the action head, and Eagle's describes the vision-language backbone.
A value whose type allows one choice marks an option that no published N1.5 uses, and that is not built here.
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from embodia.errors import InputError
from embodia.policies.toolkit import read_json
from embodia.schema import Schema


class _Section(BaseModel):
    """A section of a configuration file may have more keys, which change nothing here."""

    model_config = ConfigDict(extra="ignore", frozen=True)


class Transformer(Schema):
    """These are the arguments of the transformer that refines the backbone's features."""

    num_layers: PositiveInt
    num_attention_heads: PositiveInt
    attention_head_dim: PositiveInt
    dropout: float
    final_dropout: bool
    positional_embeddings: None


class DiffusionTransformer(Transformer):
    """These are the arguments of the transformer that denoises actions."""

    cross_attention_dim: PositiveInt
    output_dim: PositiveInt
    norm_type: Literal["ada_norm"]
    interleave_self_attention: Literal[True]


class Head(_Section):
    """These are the sizes of the action head, and the parameters of its flow matching."""

    action_dim: PositiveInt
    action_horizon: PositiveInt
    max_state_dim: PositiveInt
    num_inference_timesteps: PositiveInt
    diffusion_model_cfg: DiffusionTransformer
    vl_self_attention_cfg: Transformer
    backbone_embedding_dim: PositiveInt = 1536
    input_embedding_dim: PositiveInt = 1536
    hidden_size: PositiveInt = 1024
    max_seq_len: PositiveInt = 1024
    max_num_embodiments: PositiveInt = 32
    num_target_vision_tokens: NonNegativeInt = 32
    num_timestep_buckets: PositiveInt = 1000
    noise_beta_alpha: PositiveFloat = 1.5
    noise_beta_beta: PositiveFloat = 1.0
    noise_s: PositiveFloat = 0.999
    add_pos_embed: Literal[True] = True
    use_vlln: Literal[True] = True


class _BackboneUse(_Section):
    select_layer: PositiveInt  # how many of the language model's layers are kept
    project_to_dim: None


class ModelFile(_Section):
    """This is what counts of a config.json in NVIDIA's layout."""

    action_head_cfg: Head
    backbone_cfg: _BackboneUse


class _Vision(_Section):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    image_size: PositiveInt
    patch_size: PositiveInt
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6


class _Language(_Section):
    model_type: Literal["qwen3"]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    rope_theta: PositiveFloat
    rope_scaling: None = None
    rms_norm_eps: PositiveFloat = 1e-6


class EagleFile(_Section):
    """This is what counts of Eagle's config.json."""

    vision_config: _Vision
    text_config: _Language
    image_token_index: NonNegativeInt
    select_layer: Literal[-1]
    use_pixel_shuffle: Literal[False]
    mlp_connector_layers: Literal[1]

    @property
    def tokens_per_picture(self) -> int:
        """The number of patches in a picture, each of which is one token of the prompt."""
        return (self.vision_config.image_size // self.vision_config.patch_size) ** 2


class Architecture(Schema):
    """An architecture holds all the sizes that building the network needs."""

    head: Head
    eagle: EagleFile
    language_layers: PositiveInt

    @classmethod
    def of(cls, model: ModelFile, eagle: EagleFile) -> "Architecture":
        """Join what the two files say."""
        return cls(head=model.action_head_cfg, eagle=eagle, language_layers=model.backbone_cfg.select_layer)

    def without_future_tokens(self) -> "Architecture":
        """Return the sizes for the first release of Isaac-GR00T's N1.5, which had no learnt tokens."""
        return self.model_copy(update={"head": self.head.model_copy(update={"num_target_vision_tokens": 0})})


def parse[T: BaseModel](values: object, schema: type[T], origin: str | Path) -> T:
    """Validate the values of the file `origin`, and name the first that is wrong."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise InputError(
            f"{origin} is not as GR00T N1.5 has it, at `{key}`: {first['msg']}. Copy it again, or evaluate a "
            "model with changes of its own behind its own server."
        ) from error


def read[T: BaseModel](file: Path, schema: type[T]) -> T:
    """Read a JSON file, and validate it as `parse` does."""
    return parse(read_json(file), schema, file)


_DROPOUT = {"dropout": 0.2, "final_dropout": True, "positional_embeddings": None}
PUBLISHED_NAME = "nvidia/GR00T-N1.5-3B"
PUBLISHED = ModelFile.model_validate(
    {
        "backbone_cfg": {"select_layer": 12, "project_to_dim": None},
        "action_head_cfg": {
            "action_dim": 32,
            "action_horizon": 16,
            "max_state_dim": 64,
            "num_inference_timesteps": 4,
            "backbone_embedding_dim": 2048,
            "vl_self_attention_cfg": _DROPOUT
            | {"num_layers": 4, "num_attention_heads": 32, "attention_head_dim": 64},
            "diffusion_model_cfg": _DROPOUT
            | {"num_layers": 16, "num_attention_heads": 32, "attention_head_dim": 48}
            | {"cross_attention_dim": 2048, "output_dim": 1024}
            | {"norm_type": "ada_norm", "interleave_self_attention": True},
        },
    }
)
PUBLISHED_EAGLE_NAME = "lerobot/eagle2hg-processor-groot-n1p5"
PUBLISHED_EAGLE = EagleFile(
    vision_config=_Vision(
        hidden_size=1152,
        intermediate_size=4304,
        num_hidden_layers=27,
        num_attention_heads=16,
        image_size=224,
        patch_size=14,
    ),
    text_config=_Language(
        model_type="qwen3",
        vocab_size=151680,
        hidden_size=2048,
        intermediate_size=6144,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        rope_theta=1e6,
    ),
    image_token_index=151669,
    select_layer=-1,
    use_pixel_shuffle=False,
    mlp_connector_layers=1,
)
