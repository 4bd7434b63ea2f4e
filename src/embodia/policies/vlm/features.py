"""This module runs a frozen vision encoder once for each picture, and keeps its output in host memory."""

import hashlib
import inspect
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embodia.platform import devices, torch_compat
from embodia.policies.vlm.chats import Inputs, uploaded

ARGUMENT = "mm_encoder_outputs"  # a model's `forward` takes the features under this name

_UNUSED = ("last_hidden_state", "hidden_states", "attentions")

type Features = dict[str, Any]  # the fields of the encoder's output, for one sample's pictures


def can_be_given_to(model: Any) -> bool:
    """Tell whether a model takes features in place of pictures, as most do."""
    takes_them = ARGUMENT in inspect.signature(model.forward).parameters
    return takes_them and hasattr(model.base_model, "get_image_features")


def key_of(pictures: Sequence[np.ndarray]) -> bytes:
    """Return the hash under which the features of a sample's pictures are kept."""
    hasher = hashlib.sha256()
    for picture in pictures:
        hasher.update(repr(picture.shape).encode())
        hasher.update(picture.tobytes())
    return hasher.digest()


class FeatureCache:
    """The cache keeps the features that were used last, up to `capacity` bytes."""

    def __init__(self, model: Any, capacity: float) -> None:
        self._encode = model.base_model.get_image_features
        self._arguments = inspect.signature(self._encode).parameters
        self._output_type: Any = None
        self._room = capacity
        self._kept: OrderedDict[bytes, Features] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._kept

    @torch.no_grad()
    def features(self, key: bytes, inputs: Inputs, device: torch.device, dtype: torch.dtype) -> Features:
        """Return the features of a sample's pictures, on the device."""
        if key in self._kept:
            self._kept.move_to_end(key)
            return torch_compat.tree_map_only(
                Tensor, lambda one: devices.upload(one, device), self._kept[key]
            )
        given = {name: one for name, one in inputs.items() if name in self._arguments}
        output = self._encode(**uploaded(given, device, dtype), return_dict=True)
        self._output_type = type(output)
        features = {name: value for name, value in output.items() if name not in _UNUSED}
        if self._room > 0 or self._kept:
            self._kept[key] = torch_compat.tree_map_only(Tensor, Tensor.cpu, features)
            self._room -= _bytes(features)
            while self._room < 0:
                self._room += _bytes(self._kept.popitem(last=False)[1])
        return features

    def joined(self, samples: Sequence[Features]) -> dict[str, Any]:
        """Return the features of a batch, as the model takes them under `ARGUMENT`."""
        fields = {}
        for name in samples[0]:
            values = [sample[name] for sample in samples]
            is_by_layer = name == "deepstack_features"
            fields[name] = list(map(_joined, zip(*values, strict=True))) if is_by_layer else _joined(values)
        return {"image": self._output_type(**fields)}


def without_pixels(inputs: Inputs) -> Inputs:
    """Return the inputs that a model still needs beside the features."""
    return {name: value for name, value in inputs.items() if not name.startswith(("pixel", "image_patches"))}


def _joined(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Tensor):
        return torch.cat(list(values))
    return [picture for pictures in values for picture in pictures]


def _bytes(features: Features) -> int:
    return sum(leaf.nbytes for leaf in torch_compat.tree_leaves(features) if isinstance(leaf, Tensor))
