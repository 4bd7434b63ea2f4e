"""This module gives a new policy's ResNet its first weights from the hub or a folder.

LeRobot knows only torchvision's weights, which come from PyTorch's own site as a pickle.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torchvision

from embodia.errors import InputError
from embodia.platform.tensors import TensorFiles
from embodia.policies.base_model import BaseModelRef

_FILE = "model.safetensors"
# The classifier is cut off, and a frozen BatchNorm counts no batches.
_UNUSED = ("fc.weight", "fc.bias", "num_batches_tracked")


def check(config: Any) -> None:
    """Refuse a configuration whose backbone could not keep pretrained weights."""
    if not hasattr(config, "pretrained_backbone_weights"):
        raise InputError(f"LeRobot's {config.type} has no ResNet. Remove policy.backbone_weights.")
    if getattr(config, "use_group_norm", False):
        raise InputError(
            "GroupNorm would replace the BatchNorm that policy.backbone_weights were trained with. "
            "Set policy.config.use_group_norm=false."
        )


@contextmanager
def starting_from(weights: str, config: Any) -> Iterator[None]:
    """Make each ResNet that LeRobot builds start from `weights`, which has torchvision's tensor names.

    The policies differ in where they keep a backbone, and all get it from torchvision.
    """
    folder = BaseModelRef.find(weights, (_FILE,)).folder()
    if not (folder / _FILE).is_file():
        raise InputError(f"{weights} has no {_FILE}. Give policy.backbone_weights a model that has.")
    tensors = TensorFiles([folder / _FILE])
    build = getattr(torchvision.models, config.vision_backbone)

    def build_and_load(**options: Any) -> Any:
        resnet = build(**options | {"weights": None})
        wanted = {name: value for name, value in resnet.state_dict().items() if not name.endswith(_UNUSED)}
        stored = {name: tensors.shape(name) for name in tensors.names if not name.endswith(_UNUSED)}
        if stored != {name: tuple(value.shape) for name, value in wanted.items()}:
            raise InputError(
                f"{weights} does not have the tensors of torchvision's {config.vision_backbone}. Change "
                "policy.config.vision_backbone, or give other weights, such as timm/resnet18.a1_in1k."
            )
        for name, value in wanted.items():
            value.copy_(tensors.read(name))
        return resnet

    with mock.patch.object(torchvision.models, config.vision_backbone, build_and_load):
        yield
