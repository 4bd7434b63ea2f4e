"""This module compares a policy's states and actions with those of a client, column by column."""

from collections.abc import Iterator

import numpy as np

from embodia.embodiment import (
    Affine,
    Embodiment,
    Part,
    Parts,
    gripper_conversion,
    list_parts,
    unit_ratio,
    width,
)
from embodia.serving.clients import Client

_UNKNOWN_UNIT = "unknown"


def conflicts(client: Client, policy: Embodiment) -> list[str]:
    """List the ways in which a policy's numbers are known to mean something else than the client's."""
    return [
        f"the client's {kind} is {list_parts(theirs)}, and the policy's is {list_parts(ours)}"
        for kind, theirs, ours in _vectors(client, policy)
        if width(theirs) != width(ours) or any(map(_conflict, _by_column(theirs), _by_column(ours)))
    ]


def doubts(client: Client, policy: Embodiment) -> list[str]:
    """List what only the user can vouch for, in a policy that has no conflict with the client."""
    found = [
        f"the policy's {kind} is {list_parts(ours)}, which may not be the client's {list_parts(theirs)}"
        for kind, theirs, ours in _vectors(client, policy)
        if any(map(_is_unknown, _by_column(theirs), _by_column(ours)))
    ]
    if round(policy.fps) != client.fps:
        found.append(f"the policy runs at {policy.fps:g} Hz, and the client at {client.fps:g} Hz")
    return found


def converts(client: Client, policy: Embodiment) -> bool:
    """Tell whether a client that fits has other values than the policy for some gripper."""
    maps = [conversion(policy.action, client.action)]
    if policy.state:
        maps.append(conversion(client.state, policy.state))
    return not all(np.allclose(one.scale, 1) and np.allclose(one.offset, 0) for one in maps)


def differences(client: Client, policy: Embodiment) -> list[str]:
    """List all that would or might mislead a client which gets the policy's numbers as they are."""
    found = conflicts(client, policy)
    if found:
        return found
    grippers = ["the two have other values for an open and a closed gripper"]
    return doubts(client, policy) + (grippers if converts(client, policy) else [])


def has_widths_of(client: Client, policy: Embodiment) -> bool:
    """Tell whether a policy's state and action have as many columns as the client's."""
    return all(width(theirs) == width(ours) for _, theirs, ours in _vectors(client, policy))


def conversion(source: Parts, target: Parts) -> Affine:
    """Return the map between two vectors that have no conflict. It changes only their grippers' values."""
    return gripper_conversion(_by_column(source), _by_column(target))


def _vectors(client: Client, policy: Embodiment) -> Iterator[tuple[str, Parts, Parts]]:
    yield "action", client.action, policy.action
    if policy.state:
        yield "state", client.state, policy.state


def _by_column(parts: Parts) -> Parts:
    """Split parts into single columns, as two descriptions of one vector may group them differently."""
    return tuple(part.model_copy(update={"size": 1}) for part in parts for _ in range(part.size))


def _conflict(theirs: Part, ours: Part) -> bool:
    if "other" in (theirs.meaning, ours.meaning):
        return _differ_in_scale(theirs.unit, ours.unit)
    if (theirs.meaning, theirs.rotation) != (ours.meaning, ours.rotation):
        return True
    if theirs.meaning == "joint_velocity":
        # DROID's commands have no unit and end at 1, so nearly any value in deg/s would mean full speed.
        return _differ_in_scale("rad/s", ours.unit)
    is_same_unit = theirs.unit == ours.unit or unit_ratio(theirs.unit, ours.unit) == 1
    return _UNKNOWN_UNIT not in (theirs.unit, ours.unit) and not is_same_unit


def _differ_in_scale(first: str, second: str) -> bool:
    """Tell whether two units are known to measure one quantity in different sizes, as `rad` and `deg` do."""
    return unit_ratio(first, second) not in (None, 1)


def _is_unknown(theirs: Part, ours: Part) -> bool:
    if theirs.meaning == "other":
        return False
    if theirs.meaning == "gripper":
        return ours.open is None
    return ours.meaning == "other" or ours.unit == _UNKNOWN_UNIT != theirs.unit
