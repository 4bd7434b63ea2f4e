"""This module converts episodes in parallel, and then assembles them into a data set."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from embodia.datasets import layout
from embodia.datasets.card import Card
from embodia.datasets.convert import mapping, staging, writer
from embodia.datasets.convert.ledger import (
    LEDGER,
    IngestTask,
    Ledger,
    Refusal,
    SourceFiles,
    remove_unused,
    staged_folder,
)
from embodia.datasets.convert.sources import Recordings, no_usable_episode_error
from embodia.datasets.convert.staging import Staged
from embodia.datasets.episode import CRASHED, BadEpisode
from embodia.datasets.layout import Rejection, SideFile
from embodia.errors import InputError
from embodia.platform import cluster, progress
from embodia.platform.cluster import forking, stream
from embodia.platform.redaction import public_address, redacted
from embodia.platform.storage.files import check_shared, each, remove, write_json
from embodia.platform.storage.output import scratch, writing

# So little work is done here before Ray would have started.
_MAX_EPISODES_WITHOUT_RAY = 8
_MAX_BYTES_WITHOUT_RAY = 64 << 20

type Outcome = tuple[str, Refusal | None]  # an episode's name, and why it was set aside if it was
type Spread = Callable[[Converter, Sequence[IngestTask]], Iterator[Outcome]]  # like `map`, in any order


@dataclass(frozen=True)
class Converter:
    """A converter is what a worker calls on each episode. It stages the episode, or says why it cannot."""

    recordings: Recordings
    card: Card
    out: Path

    def __call__(self, task: IngestTask) -> Outcome:
        check_shared(self.out / LEDGER)
        folder = staged_folder(self.out, task.version)
        try:
            with writing(self.out), self.recordings.open(task.entry) as recording:
                episode = mapping.to_episode(recording, self.card)
                staging.stage(episode, task.name, self.card.fps, folder, self.card.encoding)
        except BadEpisode as error:
            return task.name, Refusal(version=task.version, reason=redacted(str(error)))
        return task.name, None


def convert(
    converter: Converter, tasks: Sequence[IngestTask], ledger: Ledger, spread: Spread, strict: bool = False
) -> None:
    """Convert episodes, and assemble the data set from them and from those that `ledger` lists.

    An episode that the ledger lists already keeps its position. With `strict`, none may be set aside.
    """
    out = converter.out
    source = converter.recordings.reader.source
    write_json(scratch(out) / "begun.json", {})  # from now on the folder is bound to this card
    ledger.write(out)

    refused = _stage_all(converter, tasks, spread, strict)
    converted = {task.name: task.version for task in tasks if task.name not in refused}
    staged = _read_staged(out, [*ledger.episodes.values(), *converted.values()])
    refused |= _refuse_odd_shapes(converted, ledger, staged)
    refused = {task.name: refused[task.name] for task in tasks if task.name in refused}  # in their order
    added = {name: version for name, version in converted.items() if name not in refused}
    if strict:
        refuse_any(refused)
    if not added and not ledger.episodes:
        remove(scratch(out))  # nothing was made, so the folder is free for another attempt
        Ledger().write(out)
        name, refusal = next(iter(refused.items()))
        raise no_usable_episode_error(source, f"{name}: {refusal.reason}")

    still_rejected = {name: refusal for name, refusal in ledger.rejected.items() if name not in added}
    ledger = ledger.model_copy(
        update={"episodes": ledger.episodes | added, "rejected": still_rejected | refused}
    )
    episodes = [(staged_folder(out, version), staged[version]) for version in ledger.episodes.values()]
    side_file = _side_file(converter.card, ledger, (episode for _, episode in episodes))
    (out / layout.INFO).unlink(missing_ok=True)  # unfinished from here on, so a kill is followed by a rebuild
    SourceFiles.add(out, str(source), (task for task in tasks if task.name in added))
    ledger.write(out)
    remove_unused(out, ledger)
    writer.assemble(out, episodes, side_file)


def spread(converter: Converter, tasks: Sequence[IngestTask], workers: int | None) -> Iterator[Outcome]:
    """Convert the episodes on Ray, or on this machine if they are few. A crash costs only its episode."""
    is_small = (
        len(tasks) <= _MAX_EPISODES_WITHOUT_RAY and sum(task.size for task in tasks) <= _MAX_BYTES_WITHOUT_RAY
    )
    if not tasks or (is_small and workers is None and cluster.is_private()):
        return forking.map_forked(converter, tasks, crashed=_crashed)
    return stream.map_stream(converter, tasks, workers, crashed=_crashed)


def _crashed(task: IngestTask) -> Outcome:
    """Refuse an episode under no version, so that it is tried again: the machine may have been at fault."""
    return task.name, Refusal(version="", reason=CRASHED)


def _stage_all(
    converter: Converter, tasks: Sequence[IngestTask], spread: Spread, strict: bool
) -> dict[str, Refusal]:
    """Stage the episodes that are not staged yet, and return the refusals by episode."""
    out = converter.out
    is_staged = each(staging.is_staged, [staged_folder(out, task.version) for task in tasks], out)
    missing = [task for task, staged in zip(tasks, is_staged, strict=True) if not staged]
    done = len(tasks) - len(missing)
    refused = {}
    with progress.bar("ingest", len(tasks)) as show_progress:
        for name, refusal in spread(converter, missing):
            if refusal:
                refused[name] = refusal
            if strict:
                refuse_any(refused)
            done += 1
            show_progress(done)
    return refused


def refuse_any(refused: Mapping[str, Refusal]) -> None:
    """Raise the first refusal as an error, if there is one. This is what --strict does."""
    if refused:
        name, refusal = next(iter(refused.items()))
        raise InputError(f"{name}: {refusal.reason} Without --strict it is set aside.")


def _read_staged(out: Path, versions: Sequence[str]) -> dict[str, Staged]:
    """Return the summary of each staged episode, by version."""

    def read(version: str) -> Staged:
        folder = staged_folder(out, version)
        episode = staging.read_summary(folder)
        if not episode:
            raise InputError(f"{folder} is gone, so {out} cannot be changed. Choose another folder.")
        return episode

    return dict(zip(versions, each(read, versions, out), strict=True))


def _refuse_odd_shapes(
    converted: Mapping[str, str], ledger: Ledger, staged: Mapping[str, Staged]
) -> dict[str, Refusal]:
    """Refuse the new episodes whose shape is not the usual one. `converted` holds their versions, by name.

    The usual shape is the most common in the data set so far, or among the new episodes if it is empty.
    """
    if not converted:
        return {}
    reference = ledger.episodes or converted
    shape_counts = Counter(_shape(staged[version]) for version in reference.values())
    usual_shape, _ = shape_counts.most_common(1)[0]
    refused = {}
    for name, version in converted.items():
        for own, usual in zip(_shape(staged[version]), usual_shape, strict=True):
            if own != usual and name not in refused:
                refused[name] = Refusal(version=version, reason=f"it has {own}, and the others {usual}.")
    return refused


def _shape(episode: Staged) -> tuple[str, ...]:
    """Describe in phrases what all episodes must share: each camera's size and each stream's width.

    A stream of another width has its columns in other places.
    """
    phrases = []
    for name, camera in episode.cameras.items():
        phrases.append(f"{camera.info['video.width']}x{camera.info['video.height']} pictures from {name}")
    for name, width in episode.widths.items():
        phrases.append(f"{width} values a row in '{name}'")
    return tuple(phrases)


def _side_file(card: Card, ledger: Ledger, episodes: Iterable[Staged]) -> SideFile:
    """Return what the data set says of itself. The address of the labels is stored without its secrets."""
    labels = public_address(card.droid_labels) if card.droid_labels else card.droid_labels
    rejected = [Rejection(source=name, reason=refusal.reason) for name, refusal in ledger.rejected.items()]
    return SideFile(
        embodiment=card.embodiment,
        card=card.model_copy(update={"droid_labels": labels}),
        rejected=tuple(rejected),
        notes=Counter(note for episode in episodes for note in dict.fromkeys(episode.notes)),
    )
