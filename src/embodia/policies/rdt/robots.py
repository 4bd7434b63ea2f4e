"""This module decides how RDT sees a robot: which cameras it gets, and where the numbers lie."""

from collections.abc import Sequence

import numpy as np

from embodia.datasets.dataset import Dataset
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.policies import Robot
from embodia.policies.rdt import slots
from embodia.policies.rdt.architecture import SLOTS, Architecture
from embodia.policies.rdt.config import RdtConfig
from embodia.policies.rdt.slots import Packing, Place
from embodia.policies.toolkit import ACTION, STATE, Columns
from embodia.schema import Schema

CAMERA_ROLES = ("exterior", "right wrist", "left wrist")  # in the order of the model's picture tokens


class Convention(Schema):
    """A convention is what a spec stores of one robot."""

    cameras: tuple[str | None, ...]  # for each of `CAMERA_ROLES`, up to the last that the robot fills
    state: tuple[Place, ...]  # for each of the embodiment's parts
    action: tuple[Place, ...]
    # These describe the training data. The first two are by slot, and only training uses them.
    state_mean: tuple[float, ...] = (0.0,) * SLOTS
    state_deviation: tuple[float, ...] = (0.0,) * SLOTS
    action_range: Columns | None = None


class Adapter:
    """An adapter converts one robot's numbers, alike in training and in acting.

    Attributes:
        mask: The slots that the state or the action fills, float32 [128]. RDT has one mask for both.
    """

    def __init__(self, robot: Robot) -> None:
        embodiment = robot.embodiment
        self.convention = Convention.model_validate(robot.convention)
        self.rate = embodiment.fps
        self.state = Packing(embodiment.state, self.convention.state, self.rate)
        self.action = Packing(
            embodiment.action, self.convention.action, self.rate, self.convention.action_range
        )
        self.mask = (self.state.mask | self.action.mask).astype(np.float32)
        self.state_mean = np.array(self.convention.state_mean, np.float32)
        self.state_deviation = np.array(self.convention.state_deviation, np.float32)


def convention_of(settings: RdtConfig, embodiment: Embodiment, origin: str) -> Convention:
    """Map a robot by the meaning of its parts and the views of its cameras, or refuse it."""
    names = [part.name for part in (*embodiment.state, *embodiment.action) if part.meaning != "other"]
    two_arms = len(set(map(slots.is_left, names))) == 2  # a single arm takes the right arm's slots
    return Convention(
        cameras=_cameras(settings.cameras, embodiment, two_arms, origin),
        state=slots.place(embodiment.state, "state", settings.state_slots, two_arms, origin),
        action=slots.place(embodiment.action, "action", settings.action_slots, two_arms, origin),
    )


def check_cameras(convention: Convention, arch: Architecture, origin: str, model: str) -> None:
    """Refuse a robot that has a camera in a place which the model lacks."""
    if len(convention.cameras) > arch.grid.cameras:
        raise InputError(
            f"{model} has no place for the camera {convention.cameras[-1]} of {origin}. It takes only these "
            f"views: {', '.join(CAMERA_ROLES[: arch.grid.cameras])}. Keep only those, in the card or in "
            "policy.cameras."
        )


def refuse_unknown_parts(settings: RdtConfig, embodiments: Sequence[Embodiment]) -> None:
    """Refuse a slot that was chosen for a part which no robot has."""
    for vector, chosen in (("state", settings.state_slots), ("action", settings.action_slots)):
        known = dict.fromkeys(part.name for embodiment in embodiments for part in getattr(embodiment, vector))
        for name in chosen:
            if name not in known:
                raise InputError(
                    f"policy.{vector}_slots names the part {name}, which no robot's {vector} has. "
                    f"Choose from: {', '.join(known) or 'none'}."
                )


def _cameras(
    chosen: Sequence[str | None] | None, embodiment: Embodiment, two_arms: bool, origin: str
) -> tuple[str | None, ...]:
    names = [camera.name for camera in embodiment.cameras]
    cameras = list(_cameras_by_view(embodiment, two_arms, origin) if chosen is None else chosen)
    for name in cameras:
        if name is not None and name not in names:
            raise InputError(
                f"policy.cameras names {name}, which {origin} lacks. Choose from: {', '.join(names)}."
            )
    while cameras and cameras[-1] is None:
        cameras.pop()
    return tuple(cameras)


def _cameras_by_view(embodiment: Embodiment, two_arms: bool, origin: str) -> tuple[str | None, ...]:
    """Take the head's camera or else the first exterior one. A single arm's wrist counts as the right one."""
    head, exterior, wrists = (
        [camera.name for camera in embodiment.cameras if camera.view == view]
        for view in ("head", "exterior", "wrist")
    )
    if len(wrists) > 1 and (len(wrists), sum(map(slots.is_left, wrists))) != (2, 1):
        raise InputError(
            f"The names of {origin}'s wrist cameras, {' and '.join(wrists)}, do not tell the right from the "
            'left. In the card, keep two and put "left" in the name of one. Or give '
            "--set 'policy.cameras=[EXTERIOR, RIGHT, LEFT]', with null for one that is missing."
        )
    outside = next(iter(head + exterior), None)
    if two_arms and len(wrists) == 1 and slots.is_left(wrists[0]):
        return outside, None, wrists[0]
    return outside, *sorted(wrists, key=slots.is_left)


def with_statistics(convention: Convention, datasets: Sequence[Dataset]) -> Convention:
    """Add the states' mean and deviation, and the actions' range, from one robot's data sets."""
    embodiment = datasets[0].embodiment
    packing = Packing(embodiment.state, convention.state, embodiment.fps)
    count = 0
    sums = np.zeros((2, SLOTS))  # of the values, and of their squares
    for block in (block for dataset in datasets for block in dataset.kept_blocks(STATE)):
        vectors = packing.pack(block).astype(float)
        vectors = vectors[np.isfinite(vectors).all(axis=1)]
        count += len(vectors)
        sums += vectors.sum(axis=0), np.square(vectors).sum(axis=0)
    mean, mean_square = sums / max(count, 1)
    blocks = (block for dataset in datasets for block in dataset.kept_blocks(ACTION))
    extremes = np.concatenate([(block.min(axis=0), block.max(axis=0)) for block in blocks])
    measured = {
        "state_mean": tuple(mean.tolist()),
        "state_deviation": tuple(np.sqrt(np.maximum(mean_square - mean**2, 0)).tolist()),
        "action_range": Columns.spanning(extremes),
    }
    return convention.model_copy(update=measured)
