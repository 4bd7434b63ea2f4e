"""Recognises what LeRobot saved, and checks it before LeRobot reads it."""

from pathlib import Path
from typing import Any

from embodia.errors import InputError
from embodia.platform.storage.files import inside, read_json
from embodia.policies import Exported

CONFIG = "config.json"
PREPROCESSOR, POSTPROCESSOR = "policy_preprocessor.json", "policy_postprocessor.json"
FILES = (CONFIG, "model*.safetensors*", "policy_*", "*tokenizer/*", Exported.FILE)

_SAVED = "pretrained_model"  # in each of lerobot-train's checkpoints
_OWN_STEPS = ("lerobot.processor.", "lerobot.policies.")


def is_policy(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and {"type", "input_features"} <= read_json(folder / CONFIG).keys()


def policies_in(path: Path) -> list[Path]:
    """One policy, or those in a checkpoint or a whole output of lerobot-train, oldest first."""
    for folder in (path, path / _SAVED):
        if is_policy(folder):
            return [folder]
    steps = path if path.name == "checkpoints" else path / "checkpoints"
    found = [step / _SAVED for step in steps.iterdir()] if steps.is_dir() else []
    numbered = [folder for folder in found if step_of(folder) is not None and is_policy(folder)]
    return sorted(numbered, key=lambda folder: step_of(folder) or 0)


def step_of(folder: Path) -> int | None:
    return int(folder.parent.name) if folder.name == _SAVED and folder.parent.name.isdecimal() else None


def read_config(folder: Path, origin: str) -> tuple[str, dict[str, Any]]:
    """The policy's type, and the rest of its configuration."""
    if not is_policy(folder):
        raise InputError(
            f"{origin} is not a LeRobot policy: it has no {CONFIG} with a type and input features. "
            f"Give a {_SAVED} folder or its name on the hub."
        )
    config = read_json(folder / CONFIG)
    return str(config.pop("type")), config


def check_weights(folder: Path, origin: str) -> None:
    if not any(folder.glob("model*.safetensors")):
        raise InputError(
            f"{origin} has no model.safetensors. Copy it again; if it is a PEFT adapter, merge it first."
        )


def read_steps(file: Path) -> dict[str, dict[str, Any]]:
    """Each processor step's settings, by the name that overrides it. A step may name any class to import."""
    if not file.is_file():
        raise InputError(
            f"{file} is missing. Copy it again; if the policy is older than LeRobot's processors, convert it "
            "with `python -m lerobot.processor.migrate_policy_normalization`."
        )
    steps = read_json(file).get("steps")
    if not isinstance(steps, list) or not all(
        isinstance(step, dict) and isinstance(step.get("config", {}), dict) for step in steps
    ):
        raise InputError(f"{file} has no list of steps. Copy it again.")
    found = {}
    for step in steps:
        name = str(step.get("registry_name", step.get("class")))
        if "registry_name" not in step and not name.startswith(_OWN_STEPS):
            raise InputError(
                f"{file} names the code {name}, and only LeRobot's own steps are run. Remove that step, "
                "or evaluate the policy behind its own server."
            )
        inside(file.parent, str(step.get("state_file", "")))
        found[name.rpartition(".")[2]] = step.get("config", {})
    return found
