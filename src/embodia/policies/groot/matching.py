"""This module finds GR00T's keys among a robot's cameras and columns, and refuses where that is in doubt."""

from collections.abc import Mapping, Sequence

from embodia.embodiment import Embodiment, Part
from embodia.errors import InputError
from embodia.policies.groot.convention import Quantity
from embodia.policies.groot.data_configs import split_entry
from embodia.policies.groot.normalisation import NEEDED_STATISTICS, ROTATION_SIZES
from embodia.policies.toolkit import columns, width


def cameras_for(
    keys: Sequence[str], robot: Embodiment, sources: Mapping[str, str], chosen: Sequence[str] | None
) -> list[str]:
    """Return the robot's camera for each of the model's pictures.

    `sources` has the cameras' names by their keys in the recordings. The user's `chosen` cameras go first.
    """
    names = [camera.name for camera in robot.cameras]
    offered = ", ".join(names) or "none"
    if chosen:
        if len(chosen) != len(keys) or not set(chosen) <= set(names):
            raise InputError(
                f"policy.cameras is {', '.join(chosen)}, but the model takes {len(keys)} pictures "
                f"({', '.join(keys)}) and the robot's cameras are {offered}. Name one of those for each."
            )
        return list(chosen)
    if len(keys) == len(names) == 1:
        return names
    known = {name: name for name in names} | {_short(source): name for source, name in sources.items()}
    missing = [key for key in keys if _short(key) not in known]
    if missing:
        raise InputError(
            f"The model takes the pictures {', '.join(keys)}, and the robot's cameras are {offered}. Say "
            f"which is {missing[0]}, by listing the robot's in the model's order as policy.cameras."
        )
    return [known[_short(key)] for key in keys]


def _short(key: str) -> str:
    return key.removeprefix("observation.images.").removeprefix("video.")


def located(
    vector: str, entries: Sequence[str], known: Mapping[str, Quantity], parts: tuple[Part, ...]
) -> list[Quantity]:
    """Return the `known` quantities that `entries` choose, with their modes and their columns in `parts`.

    `vector` is "state" or "action". `known` is in the order of the model's metadata.
    """
    modes = dict(map(split_entry, entries))
    unknown = [key for key in modes if key not in known]
    if unknown or len(modes) < len(entries):
        cause = f"has no {unknown[0]}" if unknown else "has each key once"
        raise InputError(
            f"The {vector} {cause}. Its keys are {', '.join(known) or 'none'}. Choose another "
            f"policy.data_config, or list the keys as policy.{vector}."
        )
    starts = _starts(vector, [known[key] for key in modes], list(known), parts)
    quantities = [
        known[key].model_copy(update={"start": starts[key], "mode": mode}) for key, mode in modes.items()
    ]
    for quantity in quantities:
        _check_mode(vector, quantity)
    if vector == "action" and sum(quantity.size for quantity in quantities) != width(parts):
        left_out = [part.name for part in parts if part.name not in modes]
        raise InputError(
            f"The model gives no action for {', '.join(left_out)}. Leave that out of the card's action, or "
            "add it to policy.action."
        )
    return quantities


def _starts(
    vector: str, wanted: Sequence[Quantity], order: Sequence[str], parts: tuple[Part, ...]
) -> dict[str, int]:
    """Find each quantity's first column by its name, or else by its place if the widths and orders agree."""
    by_name = {part.name: where for part, where in columns(parts)}
    named = {one.key: by_name[one.key] for one in wanted if one.key in by_name}
    if all(one.key in named and named[one.key].stop - named[one.key].start == one.size for one in wanted):
        return {key: where.start for key, where in named.items()}

    starts = {}
    end = 0
    for one in wanted:
        starts[one.key] = end
        end += one.size
    is_in_order = list(starts) == [key for key in order if key in starts]
    if end == width(parts) and is_in_order and all(starts[key] == named[key].start for key in named):
        return starts
    raise InputError(
        f"The model's {vector} is {' + '.join(f'{one.size} {one.key}' for one in wanted)}, and the robot's "
        f"is {' + '.join(f'{part.size} {part.name}' for part in parts) or 'empty'}. Give the card's parts "
        "the model's names and sizes."
    )


def _check_mode(vector: str, quantity: Quantity) -> None:
    mode = quantity.mode
    subject = f"The {vector}'s {quantity.key} cannot be normalised with {mode}"
    fix = f"Choose another normalisation in policy.{vector}."
    if mode == "sin_cos" and vector == "action":
        raise InputError(f"{subject}, which suits only a state. {fix}")
    if mode in ROTATION_SIZES and ROTATION_SIZES.get(str(quantity.rotation)) != quantity.size:
        raise InputError(f"{subject}, as it has none of NVIDIA's forms of a rotation. {fix}")
    for name in NEEDED_STATISTICS.get(mode, ()):
        if len(quantity.statistics.get(name, ())) != quantity.size:
            raise InputError(f"{subject}, as its statistics lack {quantity.size} values of `{name}`. {fix}")
