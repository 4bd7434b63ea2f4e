"""This module applies a better card to a finished data set, if it changes the description and no value.

The episodes are staged anew in a scratch folder, from what is staged already. A file of the cards, which
is written there last, commits the change. Whichever run finds that file carries the change out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from embodia.datasets import findings
from embodia.datasets.card import Card
from embodia.datasets.convert import mapping, staging
from embodia.datasets.convert.ledger import IngestTask, Ledger, staged_folder, video_name
from embodia.datasets.convert.sources import Recordings
from embodia.datasets.convert.staging import Staged
from embodia.datasets.episode import IMAGES, BadEpisode, Episode
from embodia.platform.storage.files import each, link, move, read_json, remove, replacing, write_json
from embodia.platform.storage.output import scratch
from embodia.stages.ingest import assembling, cards
from embodia.stages.ingest.workers import check_episodes, worth_reading_again

_CAMERA_FINDINGS = {"frozen_camera", "black_camera"}  # these stay, as they take the pictures to make


def value_change(
    recordings: Recordings, tasks: Sequence[IngestTask], old: Card, new: Card, workers: int | None
) -> str | None:
    """Return a phrase that says how a new card changes the values of these episodes, if it does."""
    change = next(cards.value_changes(old, new), None)
    if change or (old.vectors == new.vectors and _footage(old) == _footage(new)):
        return change
    sample = worth_reading_again(tasks, recordings.reader.source.remote)
    size = sum(task.size for task in sample)
    changes = check_episodes(_Trial(recordings, old, new), sample, size, workers, crashed=lambda _: None)
    return min(filter(None, changes), default=None)


def _footage(card: Card) -> list[str]:
    return [cards.footage(card, camera) for camera in card.cameras]


@dataclass(frozen=True)
class _Trial:
    """A trial reads an episode's numbers with two cards, and says how they differ. It decodes no picture."""

    recordings: Recordings
    old: Card
    new: Card

    def __call__(self, task: IngestTask) -> str | None:
        before = None
        try:
            with self.recordings.open(task.entry) as recording:
                before = mapping.to_episode(recording, self.old)
                now = mapping.to_episode(recording, self.new)
        except BadEpisode as error:
            return None if before is None else f"this card does not fit {task.name}: {str(error).rstrip('.')}"
        for key in self.old.vectors:
            if not np.array_equal(before.columns[key], now.columns[key]):
                return f"this card gives {task.name} other values in {key}"
        return None


def apply(out: Path, old: Card, new: Card) -> None:
    """Give a finished data set the description of `new`, which gives the same values as `old`."""
    versions = list(Ledger.read(out).episodes.values())
    staged = assembling.read_staged(out, versions)
    old_names = _old_camera_names(old, new)
    remove(_pending(out))

    def stage_anew(number: int) -> None:
        version = versions[number]
        folder = _pending(out) / version
        arrays = assembling.read_arrays(out, version)
        write_json(folder / staging.SUMMARY, _described(staged[version], arrays, new, old_names))
        renamed = {name: old_name for name, old_name in old_names.items() if name != old_name}
        for name, old_name in renamed.items():
            video = out / video_name(old_name, number)
            if video.exists():  # that of a dropped episode may be missing
                link(video, folder / f"{name}.mp4")
        if renamed:
            columns = {key: arrays[key] for key in staged[version].columns}
            histograms = {IMAGES + name: arrays[IMAGES + old_name] for name, old_name in old_names.items()}
            with replacing(folder / staging.ARRAYS) as file:
                file.write_bytes(save(columns | histograms))

    each(stage_anew, range(len(versions)), out)
    both = {"old": cards.without_secrets(old), "new": cards.without_secrets(new)}
    write_json(_card_file(out), {key: card.model_dump(mode="json") for key, card in both.items()})
    finish_pending(out)


def finish_pending(out: Path) -> None:
    """Carry out a change of the card that is committed, if there is one."""
    if not _card_file(out).exists():
        return
    committed = read_json(_card_file(out))
    old = Card.model_validate(committed["old"])
    new = Card.model_validate(committed["new"])
    ledger = Ledger.read(out)
    numbers = range(len(ledger.episodes))
    old_names = _old_camera_names(old, new)
    renamed = [name for name, old_name in old_names.items() if name != old_name]
    unused = {camera.name for camera in old.cameras} - old_names.keys()
    assembling.unfinish(out, [video_name(name, number) for name in [*renamed, *unused] for number in numbers])

    def move_in(version: str) -> None:
        for file in list((_pending(out) / version).glob("*")):
            move(file, staged_folder(out, version) / file.name)

    each(move_in, ledger.episodes.values(), out)
    for name in unused:
        remove(out / "videos" / (IMAGES + name))
    cards.bind(out, new)
    staged = assembling.read_staged(out, ledger.episodes.values())
    assembling.assemble(out, ledger, new, staged, [video_name(name, n) for name in renamed for n in numbers])
    _card_file(out).unlink()
    remove(_pending(out))


def _pending(out: Path) -> Path:
    return scratch(out) / "described"


def _card_file(out: Path) -> Path:
    return _pending(out) / "cards.json"


def _old_camera_names(old: Card, new: Card) -> dict[str, str]:
    """Return the name that each camera had, by its new name and in the new order."""
    remaining = list(old.cameras)
    old_names = {}
    for camera in new.cameras:
        same = next(one for one in remaining if cards.footage(old, one) == cards.footage(new, camera))
        remaining.remove(same)
        old_names[camera.name] = same.name
    return old_names


def _described(
    summary: Staged, arrays: dict[str, np.ndarray], card: Card, old_names: dict[str, str]
) -> Staged:
    """Return an episode's summary with a card's camera names, and the findings that its meanings give."""
    episode = Episode(
        summary.task, {key: arrays[key] for key in card.vectors}, {}, embodiment=card.embodiment
    )
    names = {*findings.find(episode, {}, card.fps), *_CAMERA_FINDINGS.intersection(summary.findings)}
    cameras = {name: summary.cameras[old_name] for name, old_name in old_names.items()}
    return summary.model_copy(
        update={"findings": tuple(sorted(names, key=findings.FINDINGS.index)), "cameras": cameras}
    )
