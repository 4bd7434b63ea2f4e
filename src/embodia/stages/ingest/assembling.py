"""This module builds a data set's tables from its ledger and its staged episodes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load

from embodia.datasets import findings, layout
from embodia.datasets.card import Card
from embodia.datasets.convert import staging, writer
from embodia.datasets.convert.ledger import Ledger, remove_unused, staged_folder, video_name
from embodia.datasets.convert.staging import Staged
from embodia.datasets.layout import Rejection, SideFile
from embodia.errors import InputError
from embodia.platform.storage.files import each, write_json
from embodia.platform.storage.output import scratch
from embodia.stages.ingest import cards
from embodia.stages.ingest.checksums import Checksums, is_table

type Summaries = Mapping[str, Staged]  # the staged episodes' summaries, by version


class StagedIsGone(InputError):
    """The user has deleted the hidden files from which a data set's tables are built."""


def read_staged(out: Path, versions: Iterable[str]) -> dict[str, Staged]:
    """Return the summary of each staged episode, by version."""

    def read(version: str) -> tuple[str, Staged]:
        folder = staged_folder(out, version)
        episode = staging.read_summary(folder)
        if not episode:
            raise StagedIsGone(f"{folder} is gone, so {out} cannot be changed. Choose another folder.")
        return version, episode

    return dict(each(read, versions, out))


def read_arrays(out: Path, version: str) -> dict[str, np.ndarray]:
    """Return a staged episode's columns and histograms."""
    return load((staged_folder(out, version) / staging.ARRAYS).read_bytes())


def video_names(card: Card, numbers: Iterable[int]) -> list[str]:
    """Return the paths in the data set of all videos of these episodes."""
    return [video_name(camera.name, number) for number in numbers for camera in card.cameras]


def unfinish(out: Path, replaced_videos: Iterable[str] = ()) -> None:
    """Mark a data set as unfinished, so that a kill from here on is followed by a new assembly."""
    (out / layout.INFO).unlink(missing_ok=True)
    checksums = Checksums(out)
    checksums.forget([*checksums.tables, *replaced_videos])
    checksums.save()


def is_finished(out: Path) -> bool:
    """Tell whether a data set's assembly came to its end, even if info.json was deleted afterwards."""
    return (out / layout.INFO).exists() or bool(Checksums(out).tables)


def assemble(
    out: Path, ledger: Ledger, card: Card, staged: Summaries, new_videos: Iterable[str] = ()
) -> None:
    """Finish a data set that is marked as unfinished, and record its tables and `new_videos` as sound."""
    remove_unused(out, ledger)
    info = write_tables(out, out, ledger, card, staged)
    # The data set opens once info.json is there, so its checksum is taken from a copy that is written first.
    info_copy = scratch(out) / "info.json"
    write_json(info_copy, info)
    checksums = Checksums(out)
    checksums.accept([*filter(is_table, checksums.present), *new_videos])
    checksums.expect(layout.INFO, info_copy.read_bytes())
    checksums.save()
    write_json(out / layout.INFO, info)


def write_tables(out: Path, target: Path, ledger: Ledger, card: Card, staged: Summaries) -> dict[str, Any]:
    """Write the tables of the data set `out` under `target`, and return what belongs in its info.json."""
    episodes = [
        (staged_folder(out, version), _as_listed(staged[version], number, ledger))
        for number, version in enumerate(ledger.episodes.values())
    ]
    side_file = _side_file(card, ledger, (episode for _, episode in episodes))
    return writer.write_all_but_info(target, episodes, side_file)


def _as_listed(episode: Staged, number: int, ledger: Ledger) -> Staged:
    """Return an episode's summary with what the ledger has learnt since it was staged."""
    changes: dict[str, Any] = {}
    if number in ledger.corrected_tasks:
        task = ledger.corrected_tasks[number]
        names = set(episode.findings) - {"empty_task"} if task else {*episode.findings, "empty_task"}
        changes |= {"task": task, "findings": tuple(sorted(names, key=findings.FINDINGS.index))}
    if number in ledger.gone:  # or the copy that the source has kept would be left out as its duplicate
        changes["digest"] = f"gone {number}"
    return episode.model_copy(update=changes)


def _side_file(card: Card, ledger: Ledger, episodes: Iterable[Staged]) -> SideFile:
    """Return what the data set says of itself."""
    rejected = [Rejection(source=name, reason=refusal.reason) for name, refusal in ledger.rejected.items()]
    return SideFile(
        embodiment=card.embodiment,
        card=cards.without_secrets(card),
        rejected=tuple(rejected),
        notes=Counter(note for episode in episodes for note in dict.fromkeys(episode.notes)),
    )
