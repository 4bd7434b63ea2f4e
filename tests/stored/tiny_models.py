"""This module makes the models that an archive's runs start from, as small as each can be."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from tests import planners
from tests.policies.groot import inputs

COSMOS3 = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "action_dim": 16}
COSMOS3 |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "rope_axes_dim": [4, 2, 2]}
_SIGN_AND_EXPONENT = np.uint32(0xFF800000)  # of a float32


def coarsen(folder):
    """Round a model's random weights to powers of two, which take a sixth of the room in an archive."""
    for file in folder.rglob("*.safetensors"):
        tensors = {
            name: (tensor.view(np.uint32) & _SIGN_AND_EXPONENT).view(np.float32)
            for name, tensor in load_file(file).items()
        }
        save_file(tensors, file, {"format": "pt"})


def shrink_built_in(patch):
    """Make the model `tiny` of Cosmos3 and of RDT smaller still."""
    from embodia.policies.cosmos3 import tiny as cosmos3
    from embodia.policies.rdt import tiny as rdt

    def coarsened(write):
        def write_and_coarsen(folder, *arguments, **options):
            write(folder, *arguments, **options)
            coarsen(folder)

        return write_and_coarsen

    patch.setattr(cosmos3, "TRANSFORMER", cosmos3.TRANSFORMER | COSMOS3)
    patch.setattr(cosmos3, "VAE", cosmos3.VAE | {"base_dim": 2, "decoder_base_dim": 2})
    patch.setattr(rdt, "_SIZES", rdt.TransformerSizes(hidden_size=8, depth=2, num_heads=1))
    for module in (cosmos3, rdt):
        patch.setattr(module, "write", coarsened(module.write))


def write_all(folder):
    coarsen(planners.write_model(folder / "planner"))
    _write_groot(folder / "groot", folder / "eagle")
    (folder / "sam2").mkdir()
    (folder / "sam2/config.json").write_text('{"model_type": "sam2_video"}')
    (folder / "sam2/model.safetensors").write_text("never loaded")


def _write_groot(folder, eagle_folder):
    """Write a GR00T N1.5 in NVIDIA's layout, which knows no robot yet."""
    import torch

    from embodia.policies.groot import weights
    from embodia.policies.groot.architecture import Architecture, EagleFile, ModelFile
    from embodia.policies.groot.model import Network
    from tests.policies.groot import tiny

    head = inputs.MODEL["action_head_cfg"]
    narrow = {"attention_head_dim": 2}
    model = inputs.MODEL | {
        "action_head_cfg": head
        | {"backbone_embedding_dim": 4, "input_embedding_dim": 4, "hidden_size": 4}
        | {"vl_self_attention_cfg": head["vl_self_attention_cfg"] | narrow}
        | {
            "diffusion_model_cfg": head["diffusion_model_cfg"]
            | narrow
            | {"cross_attention_dim": 4, "output_dim": 4}
        }
    }
    eagle = inputs.EAGLE | {
        "vision_config": inputs.EAGLE["vision_config"] | {"hidden_size": 2},
        "text_config": inputs.EAGLE["text_config"] | {"hidden_size": 4},
    }
    with torch.device("meta"):
        network = Network(Architecture.of(ModelFile(**model), EagleFile(**eagle)))
    tensors = {}
    for name, parameter in network.named_parameters():
        shape = parameter.shape
        if weights.is_projector(name):
            name = name.replace(".weight", ".W").replace(".bias", ".b")
            shape = (32, *shape[::-1])
        for ours, theirs in weights._RENAMED.items():
            name = name.replace(ours, theirs)
        tensors[name] = inputs.weight(name, shape)
    tiny.write_nvidia(folder, {"gr1": {}, "oxe_droid": {}}, tensors)
    (folder / "config.json").write_text(json.dumps(model))
    (inputs.write_eagle(eagle_folder) / "config.json").write_text(json.dumps(eagle))
    coarsen(folder)
