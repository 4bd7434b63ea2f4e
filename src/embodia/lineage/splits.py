"""This module tells which episodes a policy and its ancestors trained on, so that none counts as held out.

A run records a checksum of each episode's actions and states. An episode is thus known again after its data
set has been moved, appended to, exported, ingested anew, augmented or replayed.
"""

import base64
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from embodia.datasets import copies
from embodia.datasets.checksums import TRIMMED_FROM, of_rows
from embodia.datasets.convert.ledger import Ledger
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Edits, episode_column
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.held_out import Split, origins, real_episodes, split_for
from embodia.datasets.mix import DataSettings, wanted_episodes
from embodia.platform import progress
from embodia.policies.lineage import DataRecord, PolicyRecord, Training

_CHECKSUM = np.dtype("<u4")  # two episodes rarely share one, and then both count as seen


class Exposure(NamedTuple):
    """An exposure says what some trainings did with the episodes of one data set."""

    seen: set[int]  # some training may have trained on these
    held_out: set[int]  # some training held these out, and none saw them


def exposure(trainings: Iterable[Training], dataset: Dataset) -> Exposure:
    """Return which episodes of `dataset` the trainings saw, in it or in any copy, and which they held out."""
    seen: set[int] = set()
    held_out: set[int] = set()
    for training in trainings:
        for record in training.data:
            if record.checksums is None:
                own = _exposure_by_place(training, record, dataset)
            else:
                own = _exposure_by_checksum(record, recorded_checksums(dataset))
            seen |= own.seen
            held_out |= own.held_out
    return Exposure(seen, held_out - seen)


def unseen_episodes(policy: PolicyRecord, dataset: Dataset) -> tuple[str, list[int]]:
    """Return the episodes on which a policy can be scored fairly, after a word for why.

    They are `held_out` if its trainings saw some of the data set, and then include those added since. They
    are all of it if it is `other_data`, and also if the policy's training is `unknown`.
    """
    if not policy.trainings():
        return "unknown", dataset.kept.tolist()
    seen, held_out = exposure(policy.trainings(), dataset)
    unseen = [episode for episode in dataset.kept.tolist() if episode not in seen]
    return "held_out" if seen or held_out else "other_data", unseen


def split_of_new_run(dataset: Dataset, fraction: float, parent: PolicyRecord | None) -> Split:
    """Return the split of a run that starts from `parent`, under whose trainings each episode keeps its side.

    A fraction of 0 asks to train on everything that is not marked by hand.
    """
    split = split_for(dataset, fraction)
    if parent is None:
        return split
    seen, held_out_before = exposure(parent.trainings(), dataset)
    held_out = (set(split.held_out) - seen) | set(dataset.edits.having("held_out"))
    if fraction:
        held_out |= held_out_before
    return _with_scored(held_out, seen, dataset)


def split_of_resumed_run(training: Training, index: int, dataset: Dataset) -> Split:
    """Return the split with which a run began, for the data set at `index` among its data."""
    record = training.data[index]
    held_out = _shuffled_split(training, record, dataset) if record.held_out is None else record.held_out
    seen = exposure(training.parent.trainings(), dataset).seen if training.parent else set()
    return _with_scored(set(held_out), seen, dataset)


def _with_scored(held_out: set[int], seen: set[int], dataset: Dataset) -> Split:
    scored = (held_out - seen).intersection(real_episodes(dataset).tolist())
    return Split(tuple(sorted(held_out)), tuple(sorted(scored)))


def following_originals(datasets: Sequence[Dataset], splits: Sequence[Split]) -> list[Split]:
    """Put each augmented or replayed episode on the side that its original has among a new run's data.

    Their numbers alone do that only until an original is marked by hand, or is exported under a new number.
    """
    kinships = [_kinship(dataset) for dataset in datasets]
    # This holds whether the originals with a checksum, or in a scene, are held out. Several may share one.
    sides: dict[object, set[bool]] = defaultdict(set)
    for split, kinship in zip(splits, kinships, strict=True):
        held_out = set(split.held_out)
        for episode, kin in kinship.items():
            if not kin.is_copy:
                for key in (kin.checksum, kin.scene):
                    sides[key].add(episode in held_out)
    sides.pop(None, None)

    followed = []
    for dataset, split, kinship in zip(datasets, splits, kinships, strict=True):
        held_out, scored = set(split.held_out), set(split.scored)
        for episode, kin in kinship.items():
            own_sides = sides.get(kin.checksum) or (sides.get(kin.scene) if kin.is_replay else None)
            has_equal_originals_on_both_sides = len(sides.get(kin.checksum, ())) > 1  # its number decides
            if not kin.is_copy or not own_sides or has_equal_originals_on_both_sides:
                continue
            if True in own_sides:
                held_out.add(episode)
            elif not dataset.edits.of(episode).held_out:
                held_out.discard(episode)
            if False in own_sides:
                scored.discard(episode)
        followed.append(Split(tuple(sorted(held_out)), tuple(sorted(scored))))
    return followed


class _Kin(NamedTuple):
    """This record holds all by which a copy and its original are matched."""

    is_copy: bool
    is_replay: bool
    checksum: int
    scene: tuple[str, int] | None  # the task and the seed, for replays that store no checksum of an original


def _kinship(dataset: Dataset) -> dict[int, _Kin]:
    """Describe a data set's real episodes. `Mix` looks after those that a world model generated."""
    records = copies.of_table(dataset.episodes)
    scenes = origins(dataset)
    checksums = recorded_checksums(dataset).tolist()
    kinship = {}
    for episode in real_episodes(dataset).tolist():
        origin = scenes[episode]
        is_replay = origin is not None and origin.draw is not None
        scene = (origin.task, origin.seed) if origin else None
        kinship[episode] = _Kin(
            is_replay or records[episode] is not None, is_replay, checksums[episode], scene
        )
    return kinship


def without_copies(datasets: Sequence[Dataset], splits: Sequence[Split]) -> list[Split]:
    """Stop scoring the episodes of which a run trains on a copy, in the same data set or in another."""
    if not any(split.scored for split in splits):
        return list(splits)
    pairs = list(zip(datasets, splits, strict=True))
    trained_on = np.concatenate(
        [recorded_checksums(dataset)[np.setdiff1d(dataset.kept, split.held_out)] for dataset, split in pairs]
    )
    fair = []
    for dataset, split in pairs:
        is_copy = np.isin(recorded_checksums(dataset), trained_on)
        fair.append(replace(split, scored=tuple(episode for episode in split.scored if not is_copy[episode])))
    if any(split.scored for split in fair):
        return fair
    progress.say(
        "warning: Each held-out episode has the numbers of one that trains, so its error is too low."
    )
    return list(splits)


def copies_of_others(dataset: Dataset, episodes: Collection[int], trainings: Iterable[Training]) -> set[int]:
    """Return those of `episodes` whose numbers equal those of another that `trainings` may have seen."""
    checksums = recorded_checksums(dataset)
    others = set(np.delete(checksums, [*episodes, *_dropped_all_along(dataset, trainings)]).tolist())
    return {episode for episode in episodes if checksums[episode] in others}


def _dropped_all_along(dataset: Dataset, trainings: Iterable[Training]) -> set[int]:
    """Return the dropped episodes that none of the trainings can have seen.

    A record holds only the digest of its edits. If that is not the present one, the drop may have come later.
    """
    dropped = set(range(len(dataset.lengths))).difference(dataset.kept.tolist())
    for training in trainings:
        with_other_edits = tuple(record for record in training.data if record.edits != dataset.edits.digest)
        dropped -= exposure([training.model_copy(update={"data": with_other_edits})], dataset).seen
    return dropped


def checksums_to_record(dataset: Dataset) -> str:
    """Return `DataRecord.checksums`."""
    return base64.b64encode(recorded_checksums(dataset).tobytes()).decode()


@lru_cache(maxsize=8)  # every checkpoint of an evaluation asks for those of the same data set
def recorded_checksums(dataset: Dataset) -> np.ndarray:
    """Return the checksum of each episode as recorded, before any trim. A copy has its original's."""
    first_rows = dataset.first_rows - dataset.edits.first_frames(len(dataset.lengths))
    end_rows = np.append(first_rows[1:], len(dataset.rows[ACTION]))
    checksums = []
    untrimmed = episode_column(dataset.episodes, TRIMMED_FROM)
    records = copies.of_table(dataset.episodes)
    for copy_of, stored, first, end in zip(records, untrimmed, first_rows, end_rows, strict=True):
        if copy_of:
            checksums.append(copy_of.checksum)
        elif stored is None:
            checksums.append(of_rows(dataset.rows[ACTION][first:end], dataset.rows[STATE][first:end]))
        else:
            checksums.append(stored)
    return np.array(checksums, _CHECKSUM)


def _exposure_by_checksum(record: DataRecord, checksums: np.ndarray) -> Exposure:
    """Compare the checksums of a data set's episodes with those that a run recorded."""
    recorded = np.frombuffer(base64.b64decode(record.checksums or ""), _CHECKSUM)
    was_held_out = np.isin(np.arange(len(recorded)), record.held_out or ())
    is_seen = np.isin(checksums, recorded[~was_held_out])
    is_held_out = np.isin(checksums, recorded[was_held_out])
    # An episode that is still in its place keeps its side, even if another has the same numbers. But that
    # other must be in its place too, or `copies_of_others` could not tell that it was trained on.
    shared = min(len(checksums), record.episodes)
    in_place = np.flatnonzero(checksums[:shared] == recorded[:shared])
    trained_elsewhere = recorded[np.setdiff1d(np.flatnonzero(~was_held_out), in_place)]
    is_seen[in_place] = ~was_held_out[in_place] | np.isin(checksums[in_place], trained_elsewhere)
    return Exposure(set(np.flatnonzero(is_seen).tolist()), set(np.flatnonzero(is_held_out).tolist()))


def _exposure_by_place(training: Training, record: DataRecord, dataset: Dataset) -> Exposure:
    """Judge a run of version 0.1.0, which recorded only the place, sources and size of each data set."""
    is_related = (
        record.fingerprint == dataset.fingerprint
        or record.location == str(dataset.root)
        or not Ledger.read(dataset.root).sources.keys().isdisjoint(record.sources)
    )
    if not is_related:
        return Exposure(_augmented_from(record, dataset), set())
    recorded = Dataset(dataset.root, dataset.card, edits=Edits()) if dataset.edits.episodes else dataset
    if recorded.lengths[: record.episodes].sum() == record.frames:  # it is the same, or has been appended to
        held_out = set(_shuffled_split(training, record, recorded))
        return Exposure(set(range(record.episodes)) - held_out, held_out)
    return Exposure(set(range(len(dataset.lengths))), set())  # it changed in a way that cannot be followed


def _augmented_from(record: DataRecord, dataset: Dataset) -> set[int]:
    """Return the episodes that `augment` made from a run's data set, whichever side their originals had."""
    return {
        episode
        for episode, copy_of in enumerate(copies.of_table(dataset.episodes))
        if copy_of and (copy_of.data == record.location or copy_of.fingerprint == record.fingerprint)
    }


def _shuffled_split(training: Training, record: DataRecord, dataset: Dataset) -> list[int]:
    """Return the episodes that a run of version 0.1.0 held out, which were the first of one shuffle."""
    settings = DataSettings(**training.recipe["data"])
    candidates = np.intersect1d(wanted_episodes(dataset, settings), real_episodes(dataset))
    candidates = candidates[candidates < record.episodes]
    count = min(round(settings.held_out * len(candidates)), len(candidates) - 1)
    return sorted(np.random.default_rng(0).permutation(candidates)[:count].tolist())
