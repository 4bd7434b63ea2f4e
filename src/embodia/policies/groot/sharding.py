"""This module chooses which parts of the network train, and divides it into units for FSDP2."""

from embodia.policies import Unit
from embodia.policies.groot.config import GrootConfig
from embodia.policies.groot.model import Network
from embodia.policies.torch_toolkit import Caller


def freeze(network: Network, settings: GrootConfig) -> None:
    """Freeze what the settings do not tune. The layers between the two halves always train."""
    backbone = network.backbone
    head = network.action_head
    backbone.vision.requires_grad_(settings.tune_visual)
    backbone.vision.head.requires_grad_(False)  # SigLIP's pooling, whose output nothing reads
    backbone.projector.requires_grad_(settings.tune_visual)
    backbone.language.requires_grad_(settings.tune_llm)
    for module in (*head.projectors, head.position_embedding):
        module.requires_grad_(settings.tune_projector)
    head.model.requires_grad_(settings.tune_diffusion_model)


def units_of(network: Network, settings: GrootConfig) -> list[Unit]:
    """Return the unit that trains, whose root calls the function that it is given, and any frozen one."""
    backbone = network.backbone
    head = network.action_head
    if settings.tunes_backbone:
        return [Unit(Caller(network), backbone.blocks + head.blocks, trains=True)]
    return [Unit(Caller(head), head.blocks, trains=True), Unit(backbone, backbone.blocks, trains=False)]
