"""This module recognises the folders that LeRobot saves, and checks them before LeRobot reads them."""

from pathlib import Path
from typing import Any

from embodia.errors import InputError
from embodia.platform.storage.files import inside, read_json
from embodia.policies import Exported

CONFIG = "config.json"
PREPROCESSOR = "policy_preprocessor.json"
POSTPROCESSOR = "policy_postprocessor.json"
FILES = (CONFIG, "model*.safetensors*", "policy_*", "*tokenizer/*", Exported.FILE)

_SAVED = "pretrained_model"  # in each of lerobot-train's checkpoints
_OWN_STEPS = ("lerobot.processor.", "lerobot.policies.")


def is_policy(folder: Path) -> bool:
    """Tell whether `folder` has the configuration of a LeRobot policy."""
    return (folder / CONFIG).is_file() and {"type", "input_features"} <= read_json(folder / CONFIG).keys()


def is_dropped(folder: Path) -> bool:
    """Tell whether a policy's folder holds GR00T N1.5, which LeRobot no longer loads and our plug-in does."""
    config = read_json(folder / CONFIG)
    return config["type"] == "groot" and bool(config.get("tokenizer_assets_repo"))


def policies_in(path: Path) -> list[Path]:
    """Find the policies in a policy's folder, a checkpoint or an output of lerobot-train, oldest first."""
    for folder in (path, path / _SAVED):
        if is_policy(folder):
            return [folder]
    checkpoints = path if path.name == "checkpoints" else path / "checkpoints"
    if not checkpoints.is_dir():
        return []
    candidates = [checkpoint / _SAVED for checkpoint in checkpoints.iterdir()]
    numbered = [folder for folder in candidates if step_of(folder) is not None and is_policy(folder)]
    return sorted(numbered, key=lambda folder: step_of(folder) or 0)


def step_of(folder: Path) -> int | None:
    """Return the training step of a policy in one of lerobot-train's checkpoints, and None for any other."""
    if folder.name == _SAVED and folder.parent.name.isdecimal():
        return int(folder.parent.name)
    return None


def read_config(folder: Path, origin: str) -> tuple[str, dict[str, Any]]:
    """Return the policy's type, and the rest of its configuration. `origin` names the folder in messages."""
    if not is_policy(folder):
        raise InputError(
            f"{origin} is not a LeRobot policy: it has no {CONFIG} with a type and input features. "
            f"Give a {_SAVED} folder or its name on the hub."
        )
    config = read_json(folder / CONFIG)
    return str(config.pop("type")), config


def check_weights(folder: Path, origin: str) -> None:
    """Raise `InputError` if `folder` has no weights in the safetensors format."""
    if not any(folder.glob("model*.safetensors")):
        raise InputError(
            f"{origin} has no model.safetensors. Copy it again; if it is a PEFT adapter, merge it first."
        )


def read_steps(file: Path) -> dict[str, dict[str, Any]]:
    """Return the settings of each step of a processor, by the name under which they can be overridden.

    A step may name any class for LeRobot to import, so all but LeRobot's own are refused.
    """
    if not file.is_file():
        raise InputError(
            f"{file} is missing. Copy it again; if the policy is older than LeRobot's processors, convert it "
            "with `python -m lerobot.processor.migrate_policy_normalization`."
        )
    steps = read_json(file).get("steps")
    if not isinstance(steps, list) or not all(map(_is_step, steps)):
        raise InputError(f"{file} has no list of steps. Copy it again.")
    settings = {}
    for step in steps:
        name = str(step.get("registry_name", step.get("class")))
        if "registry_name" not in step and not name.startswith(_OWN_STEPS):
            raise InputError(
                f"{file} names the code {name}, and only LeRobot's own steps are run. Remove that step, "
                "or evaluate the policy behind its own server."
            )
        inside(file.parent, str(step.get("state_file", "")))  # this refuses a path that leaves the folder
        settings[name.rpartition(".")[2]] = step.get("config", {})
    return settings


def _is_step(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("config", {}), dict)
