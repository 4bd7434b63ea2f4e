"""This module exports a policy as its base model's folder, with the trained tensors merged in."""

import shutil
import stat
from pathlib import Path

from safetensors.torch import save_file

from embodia.platform import progress
from embodia.platform.tensors import TensorFiles
from embodia.policies import PolicySpec
from embodia.policies.cosmos3.config import Cosmos3Config
from embodia.policies.cosmos3.model.weights import Weights, weight_files


def export(settings: Cosmos3Config, spec: PolicySpec, out: Path) -> None:
    """Write a diffusers folder, with one file in memory at a time. Tensors keep their file and dtype."""
    if settings.samples_actions_only or not settings.actions_see_future:
        progress.say(
            "warning: This policy's actions do not attend to future frames. Embodia opens the export with "
            "that setting, but diffusers and NVIDIA's code have none like it, and will give other actions."
        )
    folder = spec.base.folder(whole=True)
    weights = Weights(folder, spec.base.overlays)
    files = weight_files(folder)

    def skipped(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if name.startswith(".") or Path(parent, name) in files]

    shutil.copytree(folder, out, ignore=skipped, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for path in (out, *filter(Path.is_dir, out.rglob("*"))):
        path.chmod(path.stat().st_mode | stat.S_IWUSR)  # the base may be read-only
    for file in files:
        base = TensorFiles([file])
        merged = {}
        for name in base.names:
            stored_dtype = base.read(name, slice(1)).dtype
            merged[name] = weights.read(name).to(stored_dtype)
        save_file(merged, out / file.relative_to(folder), metadata={"format": "pt"})
