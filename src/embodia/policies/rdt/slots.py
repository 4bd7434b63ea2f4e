"""This module places a robot's state or action in RDT's vector of 128 slots, and takes it out again.

Each physical quantity has slots of its own, in SI units. Only grippers are normalised.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from embodia.embodiment import Part
from embodia.errors import InputError
from embodia.policies.rdt.architecture import SLOTS
from embodia.policies.toolkit import Columns, VectorConversion, columns, unit_ratio
from embodia.schema import Schema

_LEFT_ARM = 50  # its slots lie so far behind the right arm's
_FIRST_SPARE_SLOT = 103
_SCALED_UNIT = re.compile(r"(?:(-?\d*\.?\d+) )?(.*)", re.S)  # such as "0.05 m"


class _Quantity(NamedTuple):
    """A quantity is what a run of slots holds for the right arm, or for the only one."""

    first: int
    room: int
    units: tuple[str, ...]  # of the parts that it takes, after conversion
    per_step: bool = False  # whether those are changes in one step, and so become velocities


_QUANTITIES = {
    "joint_position": _Quantity(0, 10, ("rad", "m")),
    "gripper": _Quantity(10, 5, ()),
    "joint_velocity": _Quantity(15, 10, ("rad/s", "m/s")),
    "joint_delta": _Quantity(15, 10, ("rad", "m"), per_step=True),
    "position": _Quantity(30, 3, ("m",)),
    "rotation": _Quantity(33, 6, ("rad",)),
    "position_delta": _Quantity(39, 3, ("m",), per_step=True),
    "rotation_delta": _Quantity(42, 3, ("rad",), per_step=True),
}


class Place(Schema):
    """A place says where one part lies in the vector."""

    slot: int | None  # the first one; None leaves the part out
    converted: bool  # whether it has RDT's units, or else keeps its own values


def is_left(name: str) -> bool:
    """Tell whether the name of a part or a camera says "left", as in left_joints, LeftArm or l_wrist."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return any(word.lower() in ("left", "l") for word in words)


def place(
    parts: Sequence[Part], vector: str, chosen: Mapping[str, int | None], two_arms: bool, origin: str
) -> tuple[Place, ...]:
    """Return each part's place, or refuse the first part that has none.

    `vector` is "state" or "action", `chosen` has the user's slots, and `origin` names the robot in messages.
    """
    places = []
    owners: dict[int, str] = {}
    for part in parts:
        if part.name in chosen:
            where = Place(slot=chosen[part.name], converted=False)
        else:
            obstacle = _obstacle(part)
            if obstacle:
                raise _refusal(part, vector, origin, *obstacle)
            arm = _LEFT_ARM if two_arms and is_left(part.name) else 0
            where = Place(slot=_QUANTITIES[part.meaning].first + arm, converted=True)
        for slot in _slots_of(part, where):
            if slot >= SLOTS:
                raise InputError(
                    f"The {vector} part {part.name} of {origin} would end beyond slot {SLOTS - 1}. "
                    f"Lower policy.{vector}_slots.{part.name}."
                )
            if slot in owners:
                fix = 'If there are two arms, put "left" in the names of one arm\'s parts in the card.'
                raise _refusal(part, vector, origin, f"needs slot {slot}, which {owners[slot]} has", fix)
            owners[slot] = part.name
        places.append(where)
    return tuple(places)


def _obstacle(part: Part) -> tuple[str, str] | None:
    """Return why a part has no slots by its meaning, and how to mend that in the card."""
    quantity = _QUANTITIES.get(part.meaning)
    if quantity is None:
        return f"has the meaning {part.meaning}", "Give its meaning in the card."
    if _as_the_model_sees(part).size > quantity.room:
        fix = "In the card, split it into the parts of each arm."
        return f"has {part.size} values, and an arm's {part.meaning} has {quantity.room} slots", fix
    if part.meaning == "gripper" and part.open is None:
        return "does not say when it is open", "Give its `open` and `closed` in the card."
    if _factor_to_si(part) is None:
        cause = f"has the unit {part.unit}, which does not convert to {' or '.join(quantity.units)}"
        return cause, "Give its true unit in the card."
    return None


def _refusal(part: Part, vector: str, origin: str, cause: str, fix: str) -> InputError:
    key = f"policy.{vector}_slots.{part.name}"
    leave_out = f", or {key}=null to leave it out" if vector == "state" else ""
    return InputError(
        f"RDT has no slots for the {vector} part {part.name} of {origin}, which {cause}. {fix} Or give "
        f"--set {key}=SLOT to pass it as it is (the slots from {_FIRST_SPARE_SLOT} are spare){leave_out}."
    )


def _factor_to_si(part: Part) -> float | None:
    """Return the factor that takes a part's values to metres or radians, or None if its unit is not known."""
    if part.meaning == "gripper" or not part.has_unit:
        return 1.0
    match = _SCALED_UNIT.fullmatch(part.unit)
    assert match
    scale = float(match[1] or 1)
    ratios = (unit_ratio(match[2], unit) for unit in _QUANTITIES[part.meaning].units)
    return next((scale * ratio for ratio in ratios if ratio and scale), None)


def _in_si(part: Part) -> Part:
    """Describe a part after `_factor_to_si`. Only the unit of a rotation matters from there on."""
    return part.model_copy(update={"unit": "rad" if part.rotation else "unknown"})


def _as_the_model_sees(part: Part) -> Part:
    changes: dict[str, dict[str, object]] = {
        "rotation": {"rotation": "rot6d", "size": 6},
        "rotation_delta": {"rotation": "axis_angle", "size": 3},  # over a second, it is an angular velocity
        "gripper": {"open": 1.0, "closed": 0.0},
    }
    return _in_si(part).model_copy(update=changes.get(part.meaning, {}))


def _slots_of(part: Part, where: Place) -> range:
    size = _as_the_model_sees(part).size if where.converted else part.size
    return range(0) if where.slot is None else range(where.slot, where.slot + size)


class Packing:
    """A packing converts between a robot's rows, [..., width], and RDT's vectors, [..., 128].

    Attributes:
        mask: Which slots the robot fills, bool [128].
    """

    def __init__(
        self, parts: Sequence[Part], places: Sequence[Place], fps: float, usual: Columns | None = None
    ) -> None:
        """`usual` is the rows' range in the data, whose spelling of a rotation `unpack` then prefers."""
        source: list[Part] = []
        target: list[Part] = []
        factors: list[float] = []
        rates: list[float] = []
        for part, where in zip(parts, places, strict=True):
            source.append(_in_si(part) if where.converted else part)
            target.append(_as_the_model_sees(part) if where.converted else part)
            factor = _factor_to_si(part) if where.converted else 1.0
            factors += [factor or math.nan] * part.size
            is_velocity = where.converted and _QUANTITIES[part.meaning].per_step
            rates += [fps if is_velocity else 1.0] * target[-1].size
        self._factors = np.array(factors)
        self._rates = np.array(rates)
        if usual and usual.low and usual.high:
            usual = Columns.spanning(np.array([usual.low, usual.high]) * self._factors)
        self._conversion = VectorConversion(tuple(source), tuple(target), usual_source=usual)

        self._slots = [slot for pair in zip(parts, places, strict=True) for slot in _slots_of(*pair)]
        self._columns = [
            column
            for (_, run), where in zip(columns(tuple(target)), places, strict=True)
            if where.slot is not None
            for column in range(run.start, run.stop)
        ]
        self.mask = np.isin(np.arange(SLOTS), self._slots)

    def pack(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows as float32 vectors, whose other slots hold 0."""
        vectors = np.zeros((*rows.shape[:-1], SLOTS), np.float32)
        vectors[..., self._slots] = (self._conversion(rows * self._factors) * self._rates)[..., self._columns]
        return vectors

    def unpack(self, vectors: np.ndarray) -> np.ndarray:
        """Undo `pack`, for a packing that leaves no part out."""
        rows = self._conversion.inverse(vectors[..., self._slots] / self._rates)
        return (rows / self._factors).astype(np.float32)
