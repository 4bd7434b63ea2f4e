"""This module exports a policy as a checkpoint of LeRobot's Cosmos3, if that would give the same actions."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor

from embodia.datasets.episode import ACTION, IMAGES, STATE
from embodia.embodiment import Part, Parts, gripper_conversion, width
from embodia.errors import InputError
from embodia.platform.storage.files import read_json
from embodia.platform.tensors import TensorFiles
from embodia.policies import PolicySpec, Robot
from embodia.policies.cosmos3.config import Cosmos3Config
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.weights import Weights
from embodia.policies.cosmos3.transforms.canvas import composite_size, nearest_canvas
from embodia.policies.cosmos3.transforms.prompt import SEVERAL_VIEWS
from embodia.policies.cosmos3.transforms.transform import Transform

_NETWORK = "model.network."
_TO_DIFFUSERS = [  # applied in order to LeRobot's names
    (r"^mot_backbone\.(model\.language_model\.)?", ""),
    (r"\.([qkv])_proj_gen\.", r".add_\1_proj."),
    (r"\.([qkv])_proj\.", r".to_\1."),
    (r"\.o_proj_gen\.", ".to_add_out."),
    (r"\.o_proj\.", ".to_out."),
    (r"\.([qk])_norm_gen\.", r".norm_added_\1."),
    (r"\.([qk])_norm\.", r".norm_\1."),
    (r"(mlp|norm)_gen\.", r"\1_moe_gen."),
    (r"^vae2llm", "proj_in"),
    (r"^llm2vae", "proj_out"),
    (r"^action2llm", "action_proj_in"),
    (r"^llm2action", "action_proj_out"),
    (r"^action_modality_embed\.weight", "action_modality_embed"),
]
# A policy puts no picture in its prompt, so the reasoner's vision tower never runs. It is exported as a stub.
_STUB_TOWER = ("mot_backbone.model.visual.", "mot_backbone.model.projector.")
_STUB_WIDTH = 16
_STUB_SIZES = {"hidden_size": _STUB_WIDTH, "intermediate_size": _STUB_WIDTH}
_TEXT_CONFIG_KEYS = (  # LeRobot and `Architecture` have the same names for these
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
)
_ABOVE_ALL_TIMESTEPS = 1001
_CHANNEL_TYPES = {"joint_position": "joint", "position_delta": "pos", "gripper": "gripper"}


def export(settings: Cosmos3Config, spec: PolicySpec, robot: Robot, out: Path) -> None:
    """Write the weights, the configuration and the processors with which LeRobot drives `robot`."""
    from lerobot.policies.cosmos3.processor_cosmos3 import make_cosmos3_pre_post_processors
    from lerobot.policies.factory import get_policy_class

    folder = spec.base.folder()
    transform = Transform(robot, settings.chunk)
    obstacle = _obstacle(settings, transform)
    if obstacle:
        raise InputError(f"LeRobot's Cosmos3 would act differently from this policy: {obstacle}")
    weights = Weights(folder, spec.base.overlays)
    config = _lerobot_config(settings, transform, folder, weights.read("norm_moe_gen.weight").dtype)
    with torch.device("meta"):
        expected = get_policy_class(config.type)(config).state_dict()
    vae = TensorFiles((folder / "vae").glob("*.safetensors"))

    def read(name: str, like: Tensor) -> Tensor:
        if name.startswith(_STUB_TOWER):
            return torch.zeros(like.shape, dtype=like.dtype)
        if name.startswith("vae."):
            tensor = vae.read(name.removeprefix("vae."))
        else:
            tensor = weights.read(_diffusers_name(name))
        return tensor.to(like.dtype).reshape(like.shape).clone()

    out.mkdir(parents=True, exist_ok=True)
    save_torch_state_dict(
        {name: read(name.removeprefix(_NETWORK), like) for name, like in expected.items()}, out
    )
    for processor in make_cosmos3_pre_post_processors(config, _statistics(transform, robot)):
        processor.save_pretrained(out)
    config.tokenizer_name = "tokenizer"  # the copy that the processor saved
    config.save_pretrained(out)


def _diffusers_name(name: str) -> str:
    for pattern, replacement in _TO_DIFFUSERS:
        name = re.sub(pattern, replacement, name)
    return name


def _obstacle(settings: Cosmos3Config, transform: Transform) -> str | None:
    """Say why LeRobot cannot reproduce the policy and what to do, or return None if it can."""
    if not settings.actions_see_future:
        return (
            "its actions always attend to future frames. Run the policy with `embodia drive` or "
            "`embodia serve`, or train with policy.actions_see_future=true."
        )
    if settings.action_only:
        return "it always samples future frames. Export it with --set policy.action_only=false."
    config = transform.config
    views = len(config.cameras)
    fix = "Export it --to diffusers, or train with policy.robot."
    if not 1 <= views <= 3:
        return f"it lays out one to three cameras, not {views}. {fix}cameras naming so many."
    if config.canvas != nearest_canvas(composite_size(views, config.view_size)):
        return f"it knows only NVIDIA's canvases. {fix}canvas=null."
    if config.prompt != "json":
        return f"it writes only the JSON prompt. {fix}prompt=json."
    if not config.framing.startswith(SEVERAL_VIEWS):
        return f"its prompt always speaks of several views. {fix}framing='{SEVERAL_VIEWS}'"
    as_wide_as_an_action = width(transform.space.state_parts) == transform.width
    if config.state_row and (not as_wide_as_an_action or config.relative_poses):
        return f"its state row must be the robot's own state, as wide as an action. {fix}state_row=false."
    return None


def _lerobot_config(settings: Cosmos3Config, transform: Transform, folder: Path, dtype: torch.dtype) -> Any:
    """Translate our settings, the transform and the model's sizes into LeRobot's configuration."""
    from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature
    from lerobot.policies.cosmos3 import configuration_cosmos3 as lerobot

    arch = Architecture.read(folder)
    config = transform.config
    picture = PolicyFeature(FeatureType.VISUAL, (3, *config.view_size))
    inputs = {IMAGES + camera: picture for camera in config.cameras}
    if config.state_row:
        inputs[STATE] = PolicyFeature(FeatureType.STATE, (transform.width,))
    vae = read_json(folder / "vae/config.json")
    vae_keys = [field.name for field in fields(lerobot.Wan2pt2VAEConfig) if field.name in vae]
    config_class = lerobot.Cosmos3NanoConfig if arch.gated else lerobot.Cosmos3EdgeConfig
    return config_class(
        mot_backbone=_backbone_config(arch, lerobot),
        vae=lerobot.Wan2pt2VAEConfig(**{key: vae[key] for key in vae_keys}),
        tokenizer_name=str(folder / "text_tokenizer"),
        dtype=dtype,
        input_features=inputs,
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (transform.width,))},
        normalization_mapping={
            "VISUAL": NormalizationMode.IDENTITY,
            "STATE": NormalizationMode.QUANTILES,
            "ACTION": NormalizationMode.QUANTILES,
        },
        action_feature_names=_channel_names(transform.space.action_parts),
        max_action_dim=arch.action_dim,
        num_embodiment_domains=arch.num_embodiment_domains,
        chunk_size=settings.chunk,
        n_action_steps=settings.execute or settings.chunk,
        fps=transform.fps,
        domain_id=config.domain,
        use_state=config.state_row,
        idle_state=transform.space.state_is_an_action,
        view_size=config.view_size,
        view_description=config.framing.removeprefix(SEVERAL_VIEWS).strip(),
        cfg_dropout_rate=settings.prompt_dropout,
        num_inference_steps=settings.sampling_steps,
        guidance_scale=settings.guidance,
        guidance_interval=(settings.guide_above, _ABOVE_ALL_TIMESTEPS),
    )


def _backbone_config(arch: Architecture, lerobot: Any) -> Any:
    """Configure the mixture of transformers: Qwen3-VL for Nano and Super, and Nemotron for Edge."""
    text = {key: getattr(arch, key) for key in _TEXT_CONFIG_KEYS}
    rope = {"rope_type": "default", "rope_theta": arch.rope_theta, "mrope_section": list(arch.rope_axes_dim)}
    if arch.gated:
        tower = {
            "depth": 1,
            "num_heads": 1,
            "deepstack_visual_indexes": [],
            "out_hidden_size": arch.hidden_size,
        }
        return lerobot.Qwen3VLMoTConfig(
            text_config=text | {"rope_parameters": rope | {"mrope_interleaved": True}},
            vision_config=_STUB_SIZES | tower,
        )
    return lerobot.Nemotron3DenseVLMoTConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=_STUB_SIZES | {"num_hidden_layers": 1, "num_attention_heads": 1},
        projector_config={
            "input_hidden_size": _STUB_WIDTH,
            "merger_intermediate_size": _STUB_WIDTH,
            "out_hidden_size": arch.hidden_size,
        },
    )


def _channel_names(parts: Parts) -> list[str]:
    """Name each channel of an action. LeRobot reads its meaning from its name, to count idle rows."""
    return [
        f"part{number}_{_channel_type(part)}_{channel}"
        for number, part in enumerate(parts)
        for channel in range(part.size)
    ]


def _channel_type(part: Part) -> str:
    if part.rotation:
        return part.rotation.replace("axis_angle", "axisangle")
    return _CHANNEL_TYPES.get(part.meaning, "other")


def _statistics(transform: Transform, robot: Robot) -> dict[str, dict[str, Tensor]]:
    """Return the quantiles that make LeRobot normalise as the transform does.

    LeRobot maps q01 and q99 to -1 and 1. With the right pair, that also turns a gripper's sense around.
    """
    space = transform.space
    statistics = {}
    for key, scale, robot_parts, model_parts in (
        (ACTION, space.scale_actions, robot.embodiment.action, space.action_parts),
        (STATE, space.scale_state, robot.embodiment.state, space.state_parts),
    ):
        ends = scale.inverse(np.outer([-1, 1], np.ones(width(model_parts))))
        # With rot6d, LeRobot's own LIBERO adapter expects the model's form of the whole action.
        if not transform.config.rot6d:
            ends = gripper_conversion(robot_parts, model_parts).inverse(ends)
        statistics[key] = {"q01": torch.from_numpy(ends[0]), "q99": torch.from_numpy(ends[1])}
    return statistics
