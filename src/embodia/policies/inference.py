"""This module changes the settings that decide how a trained policy acts, such as its sampling steps."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from embodia.errors import InputError, suggestion
from embodia.platform.config import settings
from embodia.platform.config.dotted import flatten
from embodia.platform.config.settings import LocatedOverrides
from embodia.policies.protocols import PolicySettings, PolicySpec

PREFIX = "policy."


def split_overrides(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separate the keys of --set into those under `policy`, which keep their prefix, and the rest."""
    for_policy = {key: value for key, value in overrides.items() if f"{key}.".startswith(PREFIX)}
    rest = {key: value for key, value in overrides.items() if key not in for_policy}
    if isinstance(overrides, LocatedOverrides):
        places = overrides.places
        return LocatedOverrides(flatten(for_policy), places), LocatedOverrides(rest, places)
    return flatten(for_policy), rest


def values_of(policy: PolicySettings, keys: Iterable[str]) -> dict[str, Any]:
    """Return the values of those dotted `keys` that `policy` has, in the form of overrides."""
    values = policy.model_dump(mode="json")
    values |= flatten(values)
    return {PREFIX + key: values[key] for key in keys if key in values}


def inference_values(policy: PolicySettings) -> dict[str, Any]:
    """Return the policy's inference settings, in the form of overrides."""
    return values_of(policy, policy.INFERENCE_KEYS)


def validated(policy: PolicySettings, overrides: Mapping[str, Any]) -> PolicySettings:
    """Return the settings with flat `overrides` applied, or refuse their values."""
    return settings.validate(
        policy.model_dump(mode="json"),
        {key.removeprefix(PREFIX): value for key, value in overrides.items()},
        type(policy),
        lambda _: "The policy, as overridden",
    )


def changed_values(policy: PolicySettings, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `overrides`, and return those that change something, as the settings would hold them."""
    overrides = flatten(overrides)
    allowed = [PREFIX + key for key in policy.INFERENCE_KEYS]
    for key in overrides:
        if key not in allowed:
            raise InputError(
                f"{key} cannot be set on a trained {policy.type} policy, which takes only inference "
                f"settings. {suggestion(key, allowed)}"
            )
    if not overrides:
        return {}
    changed = validated(policy, overrides)
    before = inference_values(policy)
    after = inference_values(changed)
    if after != before:
        _ = changed.window  # a plug-in may check its settings only when it first uses them
    return {key: value for key, value in after.items() if before.get(key, ...) != value}


def with_values(spec: PolicySpec, values: Mapping[str, Any]) -> PolicySpec:
    """Return `spec` with some of its settings replaced by values that are already validated."""
    stored = copy.deepcopy(spec.settings)
    for key, value in values.items():
        settings.assign(stored, key.removeprefix(PREFIX), value, key)
    return spec.model_copy(update={"settings": stored})
