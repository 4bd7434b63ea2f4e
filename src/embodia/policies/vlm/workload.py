"""This module estimates the memory and the operations of training a planner, from its sizes alone."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.policies import PolicySpec
from embodia.policies.vlm import folders, lora
from embodia.policies.vlm.config import VlmConfig
from embodia.policies.vlm.parts import Parts, size
from embodia.policies.workload import (
    TRAINING_PER_FORWARD_FLOPS,
    ExpertCost,
    SampleCost,
    Shapes,
    UnitShapes,
    Workload,
)

PICTURE_TOKENS = "picture_tokens"  # a key of a robot's convention: the tokens of one question's pictures

_TEXT_TOKENS = 128  # of a question with a few subtasks, and its answer
_ANSWER_TOKENS = 16
_ASSUMED_PICTURE = (480, 640)  # as recorded, when there is no data
_VALUES_PER_PATCH = 16  # in multiples of the vision encoder's width, which one of its blocks holds at once
_NORM_BYTES = 12  # for each value of the hidden state: a block's two norms keep copies in fp32


class Costs:
    """This class estimates what samples of some length cost a model."""

    def __init__(self, model: Any, parts: Parts, settings: VlmConfig, dtype: torch.dtype) -> None:
        self._settings = settings
        self._bytes = dtype.itemsize
        self._blocks = len(parts.blocks)
        text = model.config.get_text_config()
        self._hidden = text.hidden_size
        self._vocabulary = text.vocab_size
        vision = getattr(model.config, "vision_config", None)
        self._vision_size = size(parts.vision)
        self._vision_width = getattr(vision, "hidden_size", self._hidden)
        self._vision_depth = getattr(vision, "num_hidden_layers", 1)
        self._patch = getattr(vision, "patch_size", 16)
        # So many patches a side become one token.
        self._merge = getattr(vision, "spatial_merge_size", None) or getattr(model.config, "scale_factor", 1)
        self._side = settings.picture_size or getattr(vision, "image_size", 512)

        block = max(parts.blocks, key=size)
        self._widths = sum(layer.out_features for layer in block.modules() if isinstance(layer, nn.Linear))
        # This counts the weights that one token meets.
        self._active = sum(map(size, parts.blocks)) - sum(map(size, parts.experts))
        self.routes = 0  # experts that a token goes to in a block
        self._expert_width = 0
        if parts.experts:
            self.routes = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", 1)
            one_expert = size(parts.experts[0]) // parts.experts[0].num_experts
            self._active += len(parts.experts) * self.routes * one_expert
            self._expert_width = one_expert // self._hidden

    def picture_tokens(self, pictures: int) -> int:
        """Estimate the tokens of some pictures, each of which is as large as the model takes them."""
        return pictures * math.ceil(self._side / (self._patch * self._merge)) ** 2

    def language_flops(self, tokens: int) -> float:
        """Count the language model's operations on one sample, forward and backward."""
        settings = self._settings
        forward = 2 * tokens * self._active + 4 * self._blocks * tokens**2 * self._hidden
        trained = (settings.layers or self._blocks) / self._blocks
        reached = 1 if settings.train_vision else trained  # backward ends at the first tensor that trains
        return forward * (1 + reached + (0 if settings.lora_rank else trained))

    def vision_flops(self, picture_tokens: int) -> float:
        """Count the vision encoder's operations on one sample's pictures."""
        forward = 2 * self._vision_size * picture_tokens * self._merge**2
        return forward * (TRAINING_PER_FORWARD_FLOPS if self._settings.train_vision else 1)

    def of_sample(self, picture_tokens: int, recorded_pixels: int) -> SampleCost:
        """Estimate the cost of a typical sample whose pictures take so many tokens."""
        tokens = picture_tokens + _TEXT_TOKENS
        hidden = tokens * self._hidden * self._bytes
        products = tokens * self._widths * self._bytes
        in_experts = self.routes * (3 * hidden + 2 * tokens * self._expert_width * self._bytes)
        kept = 2 * products + in_experts + tokens * self._hidden * _NORM_BYTES
        vision_block = picture_tokens * self._merge**2 * self._vision_width * _VALUES_PER_PATCH * self._bytes
        logits = 3 * _ANSWER_TOKENS * self._vocabulary * 4  # in fp32, with their softmax and their gradient
        trained_vision = vision_block * self._vision_depth if self._settings.train_vision else 0
        return SampleCost(
            flops=self.language_flops(tokens),
            other_flops=self.vision_flops(picture_tokens),
            loaded=4 * hidden,  # some encoders give features for several layers
            encoding=vision_block,
            encoded_together=1,
            outside_blocks=logits + 2 * hidden + trained_vision,
            shared=0,
            kept=kept,
            products=products + hidden,
            inputs=hidden,
            scratch=kept // 2,
            recorded_pixels=recorded_pixels,
            routed=self.routes * hidden,
        )


def workload(
    settings: VlmConfig, start: str | PolicySpec, data: Sequence[Windows] | Embodiment, dtype: torch.dtype
) -> Workload:
    """Estimate what training costs. Only the model's configuration is read."""
    config = folders.config_to_plan_with(start) if isinstance(start, str) else folders.config_of(start.base)
    model = folders.empty_model(config, dtype)
    parts = Parts(model, settings, dtype)
    costs = Costs(model, parts, settings, dtype)
    # A processor that cuts pictures into tiles makes more tokens than the configuration tells.
    counted = 0
    if isinstance(start, PolicySpec) and not settings.picture_size:
        counted = max((robot.convention[PICTURE_TOKENS] for robot in start.robots), default=0)
    samples = [
        costs.of_sample(max(costs.picture_tokens(len(sizes)), counted), sum(map(math.prod, sizes)))
        for sizes in _picture_sizes(settings, data)
    ]
    return Workload(
        trained=UnitShapes.of(parts.unit),
        frozen=None,
        total_parameters=sum(
            one.numel() for name, one in model.named_parameters() if not lora.is_factor(name)
        ),
        samples=tuple(samples),
        resident=0 if settings.train_vision else size(parts.vision) * dtype.itemsize,
        may_keep_frozen_whole=bool(settings.lora_rank or settings.layers),
        experts=_expert_cost(parts),
    )


def _picture_sizes(settings: VlmConfig, data: Sequence[Windows] | Embodiment) -> list[list[tuple[int, int]]]:
    """Return the recorded size of each picture of a question, for each data set."""
    if isinstance(data, Embodiment):
        return [[_ASSUMED_PICTURE] * len(settings.seen_by(data).cameras)]
    return [
        [dataset.picture_size(camera.name) for camera in settings.seen_by(dataset.embodiment).cameras]
        for dataset in (windows.dataset for windows in data)
    ]


def _expert_cost(parts: Parts) -> ExpertCost | None:
    if not parts.experts:
        return None
    parameters = [parameter for experts in parts.experts for parameter in experts.parameters()]
    return ExpertCost(
        count=math.gcd(*(experts.num_experts for experts in parts.experts)),
        shapes=Shapes.of(parameters),
        others=UnitShapes.of(parts.unit, without=set(parameters)),
    )
