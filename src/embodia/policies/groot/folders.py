"""This module recognises the folders in which NVIDIA's trainer and LeRobot 0.5 saved GR00T N1.5."""

from pathlib import Path

from embodia.errors import InputError
from embodia.policies import Exported
from embodia.policies.groot.convention import Layout
from embodia.policies.toolkit import read_json

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
METADATA = "experiment_cfg/metadata.json"
PREPROCESSOR = "policy_preprocessor.json"
POSTPROCESSOR = "policy_postprocessor.json"
EAGLE = "eagle"  # our exports keep Eagle's files in this folder
EAGLE_FILES = (CONFIG, "vocab.json", "merges.txt", "added_tokens.json")
SMALL_FILES = (CONFIG, METADATA, "policy_*", f"{EAGLE}/*", Exported.FILE)
FILES = (*SMALL_FILES, "model*.safetensors", INDEX)

_CHECKPOINTS = ("checkpoint-*", "checkpoints/*/pretrained_model", "*/pretrained_model")


def layout_of(folder: Path) -> Layout | None:
    """Tell which trainer saved GR00T N1.5 in `folder`, or return None if it holds anything else."""
    if not (folder / CONFIG).is_file():
        return None
    config = read_json(folder / CONFIG)
    if config.get("model_type") == "gr00t_n1_5":
        return "nvidia"
    # LeRobot calls N1.7 `groot` too, but gives it no such key, or leaves that empty.
    return "lerobot" if config.get("type") == "groot" and config.get("tokenizer_assets_repo") else None


def models_in(path: Path) -> dict[Path, int | None]:
    """Return the model in a folder, or else the checkpoints in a trainer's output, each with its step."""
    for folder in (path, path / "pretrained_model"):
        if layout_of(folder):
            return {folder: _step_of(folder)}
    candidates = [folder for pattern in _CHECKPOINTS for folder in path.glob(pattern)]
    steps = {folder: _step_of(folder) for folder in candidates}
    numbered = [folder for folder, step in steps.items() if step is not None and layout_of(folder)]
    return {folder: steps[folder] for folder in sorted(numbered, key=lambda folder: steps[folder] or 0)}


def _step_of(folder: Path) -> int | None:
    if folder.name == "pretrained_model":
        number = folder.parent.name
    else:
        number = folder.name.partition("checkpoint-")[2]
    return int(number) if number.isdecimal() else None


def weight_files(folder: Path) -> list[Path]:
    """Return the safetensors files of a model. An index names them, as older ones may lie beside them."""
    if (folder / INDEX).exists():
        names = {Path(str(name)).name for name in read_json(folder / INDEX).get("weight_map", {}).values()}
        return [folder / name for name in sorted(names)]
    if not (folder / "model.safetensors").exists():
        raise InputError(f"{folder} has neither model.safetensors nor {INDEX}. Copy it again.")
    return [folder / "model.safetensors"]
