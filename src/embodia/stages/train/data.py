"""This module settles the edits and the held-out episodes of a run, which stay as they were at its start."""

from collections.abc import Sequence
from pathlib import Path

from embodia.datasets import corrections
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Edits
from embodia.datasets.findings import units
from embodia.datasets.held_out import Split
from embodia.datasets.mix import DataSettings
from embodia.datasets.windows import Windows
from embodia.errors import InputError
from embodia.lineage import splits
from embodia.lineage.profiles import measure
from embodia.platform import progress
from embodia.platform.storage.files import read_stored, write_json
from embodia.policies.lineage import DataRecord, PolicyRecord, Training
from embodia.policies.profile import Profile
from embodia.stages.train import orientations

EDITS_FOLDER = "edits"  # in a run's folder

_SMALL_SHARE = 0.2  # of the samples, below which corrections are easily drowned out


def of_new_run(
    datasets: Sequence[Dataset], fraction: float, parent: PolicyRecord | None, run: Path
) -> list[Split]:
    """Copy the data sets' edits into the run's folder, and return their splits."""
    orientations.refuse_mixed(datasets, parent)
    chosen = []
    for dataset in datasets:
        if dataset.edits.digest:
            write_json(_edits_file(run, dataset.edits.digest), dataset.edits.as_stored())
        split = splits.split_of_new_run(dataset, fraction, parent)
        unscored = sorted(set(dataset.edits.having("held_out")).difference(split.scored))
        if unscored:
            progress.say(
                f"warning: {len(unscored)} of the episodes that are marked as held out in {dataset.root} are "
                "not scored, as they are generated or the starting model was trained on them."
            )
        if parent and not fraction:
            _say_held_out_before(dataset, split, parent)
        chosen.append(split)
    return splits.following_originals(datasets, chosen)


def _say_held_out_before(dataset: Dataset, split: Split, parent: PolicyRecord) -> None:
    held_out_before = splits.exposure(parent.trainings(), dataset).held_out
    trained_on = held_out_before.intersection(dataset.kept.tolist()).difference(split.held_out)
    if trained_on:
        progress.say(
            f"{dataset.name}: With data.held_out at 0, this run also trains on the episodes that the "
            f"starting model held out: {len(trained_on)} of them."
        )


def as_at_start(datasets: Sequence[Dataset], training: Training, run: Path) -> list[Dataset]:
    """Return the data sets with the edits that the run began with."""
    return [
        dataset
        if dataset.edits.digest == record.edits
        else Dataset(dataset.root, dataset.card, dataset.name, _recorded_edits(record, run))
        for dataset, record in zip(datasets, training.data, strict=True)
    ]


def profiles(windows: Sequence[Windows], so_far: Training | None) -> list[Profile]:
    """Return the profile of each data set's training episodes. A resumed run keeps those that it has."""
    stored = [record.profile for record in so_far.data] if so_far else [None] * len(windows)
    return [
        profile or measure(own.dataset, own.episodes) for profile, own in zip(stored, windows, strict=True)
    ]


def warn_of_later_edits(datasets: Sequence[Dataset], training: Training, run: Path) -> None:
    """Tell the user about each data set that was edited after the run began."""
    for dataset, record in zip(datasets, training.data, strict=True):
        if dataset.edits.digest != record.edits:
            progress.say(
                f"warning: {dataset.root} was edited after this run began, and a run keeps the edits that it "
                f"began with. To train on with the new ones, give a new --out and --model {run}"
            )


def say_doubts(datasets: Sequence[Dataset]) -> None:
    """Say what `ingest` would have of a data set that it did not make, and where units seem to differ."""
    for dataset in datasets:
        for doubt in dataset.card.doubts() if dataset.card else ():
            progress.say(f"{dataset.name}: {doubt}")
    for note in units.between(datasets):
        progress.say(f"warning: {note}")


def say_who_drove(sources: Sequence[Windows], settings: DataSettings) -> None:
    """Say what training takes from the recordings of a policy's drives, and warn if that is its mistakes."""
    drives = [source for source in sources if corrections.column_of(source.dataset)]
    if settings.corrections and not drives:
        progress.say(
            f"warning: No data set has the column `{corrections.INTERVENTION}`, so data.corrections changes "
            "nothing, and every frame is trained on."
        )
    for source in drives:
        if settings.corrections:
            _say_corrections(source, share=None if settings.weights else len(source) / sum(map(len, sources)))
        else:
            _warn_of_policy_frames(source.dataset)


def _say_corrections(source: Windows, share: float | None) -> None:
    """Say how much a person drove. `share` is the source's part of the samples, if no weights set it."""
    name = source.dataset.name
    lengths = source.lengths
    progress.say(f"{name}: Training takes only the {lengths.sum():,} frames that a person drove.")
    if share is not None and share < _SMALL_SHARE:
        progress.say(f"{name}: They make {share:.1%} of the samples. Give them more with data.weights.")
    too_short = (lengths <= source.shape.reach).sum()
    if too_short:
        progress.say(
            f"warning: {too_short} of the {len(lengths)} corrections in {name} are shorter than a window of "
            f"{source.shape.reach + 1} frames, and are left out. Use them with --set policy.pad_windows=true."
        )


def _warn_of_policy_frames(dataset: Dataset) -> None:
    by_person = corrections.driven_by_person(dataset)
    frames = dataset.lengths[dataset.kept].sum()
    by_policy = frames - sum(end - start for episode in dataset.kept for start, end in by_person[episode])
    if by_policy:
        progress.say(
            f"warning: A policy drove {by_policy:,} of the {frames:,} frames of {dataset.name}, and training "
            "imitates those too, with their mistakes. To take only the frames in which a person took over, "
            "give --set data.corrections=true."
        )


def _recorded_edits(record: DataRecord, run: Path) -> Edits:
    if record.edits is None:
        return Edits()
    file = _edits_file(run, record.edits)
    if not file.exists():
        raise InputError(f"{file} is gone, and holds the edits that the run began with. Restore it.")
    return read_stored(file, Edits)


def _edits_file(run: Path, digest: str) -> Path:
    return run / EDITS_FOLDER / f"{digest}.json"
