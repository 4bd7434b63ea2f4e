"""This module tells a recipe for reinforcement learning from one for imitation, before it is validated."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from embodia.errors import InputError
from embodia.platform import plugins
from embodia.platform.config import settings
from embodia.platform.config.dotted import flatten, is_within
from embodia.training.reinforcement.config import ReinforcementSettings


def written_keys(name: str | Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dotted keys of a recipe's file and of its overrides, as they were given."""
    values, _ = settings.read(settings.locate("recipe", name))
    return flatten(values) | flatten(overrides)


def is_for_reinforcement(name: str | Path, overrides: Mapping[str, Any]) -> bool:
    """Tell whether a recipe has the section `rollout`, or an objective that learns from rewards."""
    keys = written_keys(name, overrides)
    if any(is_within(key, ["rollout"]) for key in keys):
        return True
    objective = str(keys.get("objective.type"))
    if objective not in plugins.available("objectives"):
        return False
    return issubclass(plugins.load("objectives", objective), ReinforcementSettings)


def require_imitation(name: str | Path, overrides: Mapping[str, Any]) -> None:
    """Refuse a recipe for reinforcement learning."""
    if is_for_reinforcement(name, overrides):
        raise InputError(
            f"The recipe {name} is for reinforcement learning, which needs a trained policy and a simulator. "
            "Give it to `embodia reinforce`, or to the section `reinforce` of a pipeline."
        )


def require_reinforcement(name: str | Path, overrides: Mapping[str, Any]) -> None:
    """Refuse a recipe for imitation."""
    if not is_for_reinforcement(name, overrides):
        built_in = [other for other in settings.builtins("recipe") if is_for_reinforcement(other, {})]
        raise InputError(
            f"The recipe {name} has no section `rollout`, so it is for `embodia train`. For reinforcement "
            f"learning, give one of {', '.join(built_in)}, or a file like theirs."
        )
