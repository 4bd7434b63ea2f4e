"""This module measures the profile of training data, and finds the profile of a policy."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from embodia.checkpoints.policy_ref import PolicyRef, describes
from embodia.checkpoints.resolve import checkpoint_behind
from embodia.datasets import layout
from embodia.datasets.card import Card
from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, CAPTION_SEPARATOR, STATE
from embodia.embodiment import Embodiment, width
from embodia.errors import InputError
from embodia.lineage import links
from embodia.platform.config import settings
from embodia.platform.storage.files import is_remote, location, read_stored
from embodia.policies.lineage import DataRecord
from embodia.policies.profile import CameraProfile, Columns, Profile
from embodia.policies.protocols import KnowsTrainingData
from embodia.policies.remote.client import ServedPolicy
from embodia.realtime import motion
from embodia.realtime.watcher import magnitude

_RARE = 0.01  # the share of states that may be smaller than `min_state_magnitude`
_STATES_SAMPLED = 2**16


def of_policy(policy: PolicyRef, robot: int, card: str | None = None) -> Profile:
    """Return the profile of all the data that a policy was trained on for one of its robots.

    If the policy stores none, the data set that `card` names is measured, or else its own if that is on disk.
    The last resort is the statistics in another trainer's folder.
    """
    embodiment = policy.embodiments[robot]
    if isinstance(policy, ServedPolicy):
        given = policy.profile
        found = [given] if given and given.action.low else _of_card(card, embodiment)
        return found[0] if found else given or Profile.unknown(embodiment)
    folder = policy.checkpoint.path if policy.checkpoint else policy.spec.base.folder()
    origin = checkpoint_behind(str(folder))
    records = [record for training in (origin.trainings() if origin else []) for record in training.data]
    found = [one.profile for one in records if one.profile and describes(one.embodiment, embodiment)]
    found = found or _of_card(card, embodiment)
    if not found:
        for record in records:
            found += _recovered(record, embodiment, near=folder)
    if not found and not policy.checkpoint and isinstance(policy.spec.kind, KnowsTrainingData):
        return policy.spec.kind.pretrained_profile(policy.spec)
    return Profile.merged(found) if found else Profile.unknown(embodiment)


def _of_card(card: str | None, embodiment: Embodiment) -> list[Profile]:
    """Measure what --card names, if that is one of our data sets."""
    if not card or card in settings.builtins("card") or not (location(card) / layout.SIDE_FILE).exists():
        return []
    return _measured_if_for(embodiment, Dataset(card))


def _recovered(record: DataRecord, embodiment: Embodiment, near: Path) -> list[Profile]:
    """Measure the data set of a record that has no profile, if it is still on this machine and unchanged."""
    with suppress(InputError, OSError):
        found = None if is_remote(location(record.location)) else links.to_dataset(record, near).get("found")
        if found:
            card = Card.model_validate(record.card) if record.card else None
            return _measured_if_for(embodiment, Dataset(found, card))
    return []


def _measured_if_for(embodiment: Embodiment, dataset: Dataset) -> list[Profile]:
    return [measure(dataset, dataset.kept)] if describes(dataset.embodiment, embodiment) else []


def measure(dataset: Dataset, episodes: np.ndarray) -> Profile:
    """Measure some episodes of a data set, given by their numbers in order, in one pass over the rows."""
    embodiment = dataset.embodiment
    actions = _Extremes(width(embodiment.action))
    states = _Extremes(width(embodiment.state))
    steps = _Extremes(width(embodiment.action))
    tracking_errors = _Extremes(width(embodiment.action))
    stride = int(dataset.lengths[episodes].sum()) // _STATES_SAMPLED + 1
    magnitudes = [np.empty(0)]
    for action, state, step in _blocks(dataset, episodes):
        actions.add(action)
        states.add(state)
        steps.add(np.abs(step))
        tracking_errors.add(np.abs(action - motion.measured_pose(embodiment, state)))
        magnitudes.append(magnitude(embodiment.state, state[::stride]))
    sampled = np.concatenate(magnitudes)
    sampled = sampled[np.isfinite(sampled)]
    card = dataset.card or read_stored(dataset.root / layout.SIDE_FILE, layout.SideFile).card
    return Profile(
        state=states.columns(dataset.column_names(STATE)),
        action=actions.columns(dataset.column_names(ACTION)),
        max_step=np.maximum(steps.high, 0).tolist(),
        max_tracking_error=np.maximum(tracking_errors.high, 0).tolist(),
        min_state_magnitude=float(np.quantile(sampled, _RARE)) if len(sampled) else None,
        cameras=_cameras(dataset, card),
        format=card.format if card else None,
        task=_only_task(dataset),
    )


class _Extremes:
    """These are the lowest and the highest finite value that each column has had so far."""

    def __init__(self, size: int) -> None:
        self.low = np.full(size, np.inf)
        self.high = np.full(size, -np.inf)

    def add(self, rows: np.ndarray) -> None:
        by_column = np.ascontiguousarray(rows.T)  # numpy is slow to reduce across narrow rows
        is_finite = np.isfinite(by_column)
        self.low = np.minimum(self.low, by_column.min(axis=1, initial=np.inf, where=is_finite))
        self.high = np.maximum(self.high, by_column.max(axis=1, initial=-np.inf, where=is_finite))

    def columns(self, names: list[str]) -> Columns:
        if (self.low > self.high).any():
            return Columns(names=tuple(names))
        return Columns(names=tuple(names), low=self.low.tolist(), high=self.high.tolist())


def _blocks(dataset: Dataset, episodes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the episodes' actions and states in pieces, with the steps between actions of one episode."""
    starts = dataset.first_rows[episodes]
    ends = starts + dataset.lengths[episodes]
    first_row = 0
    row_before = np.zeros((1, width(dataset.embodiment.action)), np.float32)
    for action, state in zip(dataset.blocks(ACTION), dataset.blocks(STATE), strict=True):
        rows = first_row + np.arange(len(action))
        latest = np.searchsorted(starts, rows, side="right") - 1  # the episode that began last, if any
        is_inside = (latest >= 0) & (rows < ends[latest])
        follows_a_row = is_inside & (rows > starts[latest])
        steps = np.diff(action, axis=0, prepend=row_before)
        yield action[is_inside], state[is_inside], steps[follows_a_row]
        first_row += len(action)
        row_before = action[-1:]


def _cameras(dataset: Dataset, card: Card | None) -> dict[str, CameraProfile]:
    flips = {camera.name: card.treatment(camera).flip for camera in card.cameras} if card else {}
    cameras = {}
    for camera in dataset.embodiment.cameras:
        with suppress(InputError):  # training reports a damaged video itself
            size = dataset.picture_size(camera.name)
            cameras[camera.name] = CameraProfile(size=size, flip=flips.get(camera.name) or "none")
    return cameras


def _only_task(dataset: Dataset) -> str | None:
    tasks = set(dataset.tasks.values())
    return tasks.pop().partition(CAPTION_SEPARATOR)[0] if len(tasks) == 1 else None
