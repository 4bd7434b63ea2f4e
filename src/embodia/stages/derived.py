"""This module keeps the output folder of `imagine` and `augment`, which make one data set from another.

Workers stage the new episodes and store an outcome for each original, so a repeat does only what is missing.
The launching process then assembles the data set.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import cast

from embodia.datasets.convert import staging, writer
from embodia.datasets.dataset import Dataset
from embodia.datasets.layout import Rejection, SideFile
from embodia.datasets.video.preview import Preview
from embodia.errors import InputError
from embodia.platform.storage.files import each, read_stored, remove, write_json
from embodia.platform.storage.output import BOOKKEEPING, scratch
from embodia.schema import Schema
from embodia.wording import counted

REPORT = "report.html"

_OUTCOMES = f"{BOOKKEEPING}/outcomes"
_STAGED = f"{BOOKKEEPING}/episodes"


class Outcome(Schema):
    """An outcome is what a worker stores about one original, once it is done with it."""

    version: int = 1
    refusal: str | None = None  # why the episode was set aside
    task: str = ""  # the instruction, if the episode is shown
    preview: Preview | None = None


def episode_name(dataset: Dataset, episode: int) -> str:
    """Return the name of a data set's episode, for messages and records."""
    return f"{dataset.root} episode {episode}"


def outcome_file(out: Path, episode: int) -> Path:
    """Return the file that holds an original's `Outcome`."""
    return out / _OUTCOMES / f"{episode}.json"


def staged_folder(out: Path, name: int | str) -> Path:
    """Return the folder in which a new episode waits until the data set is assembled."""
    return out / _STAGED / str(name)


def refuse_inside(out: Path, data: str, argument: str) -> None:
    """Refuse an output folder that lies in the data which it is made from, and which `argument` named."""
    if f"{out}/".startswith(f"{data}/"):
        raise InputError(f"{out} lies inside {argument}, which is never written. Choose a folder outside it.")


def finished(out: Path, wanted: Collection[int]) -> set[int]:
    """Return the originals that have an outcome, or refuse a folder that holds others than those `wanted`."""
    done = {int(file.stem) for file in (out / _OUTCOMES).glob("*.json")}
    if done.difference(wanted):
        raise InputError(
            f"{out} holds {counted('episode', len(done))} already. Choose another folder for fewer."
        )
    return done


def begin(out: Path, summary_file: str) -> None:
    """Bind the folder to its inputs, and remove the summary that marks it as finished."""
    write_json(scratch(out) / "begun.json", {})
    (out / summary_file).unlink(missing_ok=True)


def read_outcomes[Kind: Outcome](out: Path, episodes: Sequence[int], kind: type[Kind]) -> dict[int, Kind]:
    """Return the stored outcome of each of these originals."""
    stored = each(lambda episode: read_stored(outcome_file(out, episode), kind), episodes, out)
    return dict(zip(episodes, stored, strict=True))


def rejections(outcomes: Mapping[int, Outcome], name: Callable[[int], str]) -> list[Rejection]:
    """Say which originals were set aside, and why."""
    return [
        Rejection(source=name(episode), reason=outcome.refusal)
        for episode, outcome in outcomes.items()
        if outcome.refusal
    ]


def assemble(out: Path, folders: Sequence[Path], side_file: SideFile, data: str) -> list[staging.Staged]:
    """Make `out` a data set of the staged `folders`, and return their summaries. Refuse if there is none."""
    if not folders:
        for unfinished in (out / _OUTCOMES, scratch(out)):  # so the folder is free for another attempt
            remove(unfinished)
        first = side_file.rejected[0]
        raise InputError(f"No episode of {data} can be used. {first.source}: {first.reason}")
    episodes = cast(list[staging.Staged], each(staging.read_summary, folders, out))
    writer.assemble(out, list(zip(folders, episodes, strict=True)), side_file)
    return episodes
