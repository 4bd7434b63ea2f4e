"""This module opens the folders that RDT's own trainer saves, and writes such folders."""

import shutil
from pathlib import Path

import torch

from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.policies import Exported, PolicySpec, Precision, Robot
from embodia.policies.base_model import BaseModelRef
from embodia.policies.rdt import robots, weights
from embodia.policies.rdt.architecture import FILES, Architecture
from embodia.policies.rdt.config import RdtConfig
from embodia.policies.rdt.encoders import ENCODERS
from embodia.policies.toolkit import read_stored, stable_dump


def describe(given: RdtConfig, location: Path, embodiment: Embodiment | None) -> PolicySpec:
    """Return the spec of one of our exports, or of a model from the authors' trainer.

    Only the latter takes its cameras and slots from the `given` settings, as an export records its own.
    """
    base = BaseModelRef.find(str(location), FILES)
    folder = base.folder()
    arch = Architecture.read(folder, str(location))
    settings = exported_settings(folder)
    if settings:
        its_robots = read_stored(folder / Exported.FILE, Exported).robots
    elif embodiment:
        settings = given.model_copy(update={"chunk": arch.pred_horizon, "history": arch.grid.history})
        its_robots = (_robot(settings, arch, embodiment, str(location)),)
    else:
        raise InputError(
            f"{location} does not say which robot it drives. Add --card with the robot's card, or with the "
            "data set that `embodia ingest` made of its recordings."
        )
    return PolicySpec(type=settings.type, settings=stable_dump(settings), base=base, robots=its_robots)


def _robot(settings: RdtConfig, arch: Architecture, embodiment: Embodiment, model: str) -> Robot:
    """Map a card's robot. A client need not send the cameras that the model does not see."""
    robots.refuse_unknown_parts(settings, [embodiment])
    convention = robots.convention_of(settings, embodiment, "the card")
    robots.check_cameras(convention, arch, "the card", model)
    used = tuple(camera for camera in embodiment.cameras if camera.name in convention.cameras)
    seen = embodiment.model_copy(update={"cameras": used})
    return Robot(name=embodiment.robot, embodiment=seen, convention=stable_dump(convention))


def exported_settings(folder: Path) -> RdtConfig | None:
    """Return the settings of one of our exports. An encoder in its folder replaces the one that they name."""
    if not (folder / Exported.FILE).is_file():
        return None
    settings = RdtConfig.model_validate(read_stored(folder / Exported.FILE, Exported).settings)
    return settings.model_copy(update={encoder.key: None for encoder in ENCODERS if encoder.lies_in(folder)})


def stored_precision(base: BaseModelRef) -> Precision:
    """Return the precision of a model's blocks. The authors save and run theirs in bfloat16."""
    tensors = weights.read(base, Architecture.read(base.folder(), base.location))
    return "bfloat16" if tensors["model.x_pos_embed"].dtype == torch.bfloat16 else "float32"


def export(settings: RdtConfig, base: BaseModelRef, out: Path) -> None:
    """Write the newest tensors as the authors do, with any encoder that the base model brought."""
    folder = base.folder()
    arch = Architecture.read(folder, base.location)
    if settings.sampling_steps:
        schedule = arch.noise_scheduler.model_copy(
            update={"num_inference_timesteps": settings.sampling_steps}
        )
        arch = arch.model_copy(update={"noise_scheduler": schedule})
    weights.write(weights.read(base, arch), arch, out)
    for encoder in ENCODERS:
        if getattr(settings, encoder.key) is None and encoder.lies_in(folder):
            shutil.copytree(folder / encoder.key, out / encoder.key)
