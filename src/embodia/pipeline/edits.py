"""This module carries a user's edits and clicks over to the data set that is made of changed recordings."""

from collections.abc import Sequence
from pathlib import Path

from embodia.datasets.clicks import CLICKS, Clicks
from embodia.datasets.convert import staging
from embodia.datasets.convert.ledger import Ledger, staged_folder
from embodia.datasets.edits import EDITS, Edit, Edits
from embodia.platform import progress
from embodia.wording import counted, numbered


def carry_over(earlier: Sequence[Path], out: Path) -> None:
    """Edit each episode of the data set at `out` as it is in the last edited of the `earlier` data sets.

    An episode is known by the place of its recording, as its number may have changed.
    """
    edited = [root for root in earlier if (root / EDITS).exists()]
    by_name: dict[str, tuple[Edit, Path]] = {}
    for root in sorted(edited, key=lambda root: (root / EDITS).stat().st_mtime):
        _warn_if_moved(root, out)
        by_name |= _edits_by_name(root)

    changes = {}
    untrimmed = []
    for number, (name, version) in enumerate(Ledger.read(out).episodes.items()):
        if name not in by_name:
            continue
        edit, old_folder = by_name[name]
        changes[number] = edit.model_dump()
        counts_frames = edit.trim or edit.subtasks
        if counts_frames and _length(old_folder) != _length(staged_folder(out, version)):
            changes[number] |= {"trim": None, "cut_findings": (), "subtasks": None}
            untrimmed.append(str(number))
    carried = Edits().changed(changes)
    if carried.episodes:
        carried.write(out)
        progress.say(f"{out} takes over the edits of {len(carried.episodes)} of its episodes.")
    if untrimmed:
        progress.say(
            f"warning: These episodes changed in length, so they lose their trims: {', '.join(untrimmed)}. "
            f"They also lose any subtasks that edits gave them. Edit them again with: embodia view {out}"
        )


def carry_over_clicks(earlier: Sequence[Path], out: Path) -> None:
    """Give the data set at `out` the clicks of the last clicked of the `earlier` ones, which have its card.

    Clicks are left behind if their recording is gone or has another length, as they would miss their frames.
    """
    clicked = [root for root in earlier if (root / CLICKS).exists()]
    if not clicked:
        return
    root = max(clicked, key=lambda root: (root / CLICKS).stat().st_mtime)
    before = list(Ledger.read(root).episodes.items())
    versions = Ledger.read(out).episodes
    numbers = {name: number for number, name in enumerate(versions)}
    carried = []
    lost = set()
    for video in Clicks.read(root).videos:
        name, old_version = before[video.episode]
        old_length = _length(staged_folder(root, old_version))
        if name in versions and _length(staged_folder(out, versions[name])) == old_length:
            carried.append(video.model_copy(update={"episode": numbers[name]}))
        else:
            lost.add(video.episode)
    if carried:
        Clicks(videos=tuple(carried)).write(out)
        progress.say(f"{out} takes over the clicks on {counted('video', len(carried))}.")
    if lost:
        progress.say(
            f"warning: The clicks in {numbered('episode', sorted(lost))} of {root} are left behind, as the "
            f"recording is gone or has changed in length. Click again with: embodia view {out}"
        )


def _edits_by_name(root: Path) -> dict[str, tuple[Edit, Path]]:
    """Return each episode's edit and staged folder, but for those that `ingest` dropped, and not the user."""
    edits = Edits.read(root)
    ledger = Ledger.read(root)
    return {
        name: (edits.of(number), staged_folder(root, version))
        for number, (name, version) in enumerate(ledger.episodes.items())
        if not ledger.gone.get(number)
    }


def _length(staged: Path) -> int | None:
    summary = staging.read_summary(staged)
    return summary.length if summary else None


def _warn_if_moved(root: Path, out: Path) -> None:
    for source in map(Path, Ledger.read(root).sources):
        if source.is_absolute() and not source.exists():
            progress.say(
                f"warning: {root} was edited, and its recordings are no longer in {source}. If they were "
                f"moved, {out} lacks those edits. Move them back, or edit it again."
            )
