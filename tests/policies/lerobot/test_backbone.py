"""A new policy's ResNet starts from the weights that `policy.backbone_weights` names."""

import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file

from embodia.errors import InputError
from tests.policies.lerobot import shrunken


def save_resnet(folder, name="resnet18"):
    tensors = getattr(torchvision.models, name)().state_dict()
    tensors["bn1.running_var"].uniform_(0.5, 2)
    save_file(tensors, folder / "model.safetensors")
    return tensors


def test_acts_backbone_is_the_named_one_and_pictures_get_imagenets_statistics(data, tmp_path):
    tensors = save_resnet(tmp_path)
    shrunken.job(tmp_path / "run", [data], "act", shrunken.ACT, policy__backbone_weights=str(tmp_path))
    base = load_file(tmp_path / "run/base/model.safetensors")
    for name in ("conv1.weight", "bn1.running_var", "layer4.1.conv2.weight"):
        assert torch.equal(base[f"model.backbone.{name}"], tensors[name])
    [statistics] = map(load_file, (tmp_path / "run/base").glob("policy_preprocessor*.safetensors"))
    means = [value for name, value in statistics.items() if "images" in name and name.endswith(".mean")]
    assert means[0].flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("act", shrunken.ACT, "does not have the tensors of torchvision's resnet18"),
        ("diffusion", shrunken.DIFFUSION | {"use_group_norm": True}, "use_group_norm=false"),
    ],
)
def test_weights_that_would_not_be_used_whole_are_refused(name, config, message, data, tmp_path):
    save_resnet(tmp_path, "resnet34")
    with pytest.raises(InputError, match=message):
        shrunken.job(tmp_path / "run", [data], name, config, policy__backbone_weights=str(tmp_path))
