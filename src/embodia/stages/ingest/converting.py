"""This module converts the episodes that a data set lacks in parallel, and then assembles it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from embodia.datasets.card import Card
from embodia.datasets.convert import mapping, names, staging
from embodia.datasets.convert.ledger import (
    LEDGER,
    IngestTask,
    Ledger,
    Refusal,
    SourceFiles,
    staged_folder,
    video_name,
)
from embodia.datasets.convert.sources import Recordings, no_usable_episode_error
from embodia.datasets.convert.staging import Staged
from embodia.datasets.edits import Edits
from embodia.datasets.episode import CRASHED, BadEpisode
from embodia.datasets.video import decoding
from embodia.errors import InputError
from embodia.platform import progress
from embodia.platform.redaction import redacted
from embodia.platform.storage.files import check_shared, each, remove, write_json
from embodia.platform.storage.output import scratch, writing
from embodia.stages.ingest import assembling
from embodia.stages.ingest.assembling import Summaries
from embodia.stages.ingest.matching import Matcher, lists_its_episodes
from embodia.stages.ingest.workers import map_episodes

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

    @property
    def source(self) -> str:
        """The location of the source, as the ledger has it."""
        return str(self.recordings.reader.source)

    def unsettled(self, tasks: Sequence[IngestTask], ledger: Ledger) -> list[IngestTask]:
        """Return the tasks to convert: the new and changed ones, and those that deserve another try."""
        retried = {task.name for task in tasks if not ledger.is_settled(task)}
        if retried and lists_its_episodes(self.card):  # one may be set aside for what is said of another
            retried.update(ledger.rejected)
        if self.recordings.reader.source.remote:  # version 0.1.0 took a server's error for a missing file
            for name, refusal in ledger.rejected.items():
                if refusal.version in ledger.inherited and "missing" in refusal.reason:
                    retried.add(name)
        return [task for task in tasks if task.name in retried]


def convert(
    converter: Converter, tasks: Sequence[IngestTask], ledger: Ledger, spread: Spread, strict: bool = False
) -> list[str]:
    """Convert those of a source's episodes that `ledger` lacks, assemble the data set, and return any notes.

    An episode that the data set holds already keeps its number. With `strict`, none may be set aside.
    """
    out = converter.out
    missing = converter.unsettled(tasks, ledger)
    write_json(scratch(out) / "begun.json", {})  # from now on the folder is bound to this card
    ledger.write(out)

    refused = _stage_all(converter, missing, spread, strict)
    converted = {task.name: task.version for task in missing if task.name not in refused}
    staged = assembling.read_staged(out, [*ledger.episodes.values(), *converted.values()])
    refused |= _refuse_misfits(converter, converted, ledger, staged)
    refused = {task.name: refused[task.name] for task in tasks if task.name in refused}  # in their order
    if strict:
        refuse_any(refused)
    added = [task for task in missing if task.name not in refused]
    if not added and not ledger.episodes:
        remove(scratch(out))  # nothing was made, so the folder is free for another attempt
        Ledger().write(out)
        name, refusal = next(iter(refused.items()))
        source = converter.recordings.reader.source
        problems = [] if source.remote else converter.recordings.problems()
        raise no_usable_episode_error(source, " ".join([f"{name}: {refusal.reason}", *problems]))

    tried_again = {ledger.rejected[task.name].version for task in missing if task.name in ledger.rejected}
    inherited = {version: found for version, found in ledger.inherited.items() if version not in tried_again}
    updated = _match(converter, tasks, ledger.but(inherited=inherited), staged, refused)
    if not added and _refused_versions(updated) == _refused_versions(ledger) and assembling.is_finished(out):
        updated.write(out)  # another try has changed nothing, so the fingerprint must stay
        return []
    versions = list(ledger.episodes.values())
    new_numbers = [
        number
        for number, version in enumerate(updated.episodes.values())
        if number >= len(versions) or version != versions[number]
    ]
    new_videos = assembling.video_names(converter.card, new_numbers)
    assembling.unfinish(out, new_videos)
    SourceFiles.add(out, converter.source, added)
    updated.write(out)
    assembling.assemble(out, updated, converter.card, staged, new_videos)
    return _notes_on_edits(out, ledger, updated, staged)


def drop_deleted(converter: Converter, tasks: Sequence[IngestTask], ledger: Ledger) -> None:
    """Drop the episodes that a source has lost while the rest stayed as they were. No table changes."""
    if ledger.held_from(converter.source).keys() <= {task.name for task in tasks}:
        return
    if lists_its_episodes(converter.card):
        staged = assembling.read_staged(converter.out, ledger.episodes.values())
        _match(converter, tasks, ledger, staged, {}).but(rejected=ledger.rejected).write(converter.out)


def _refused_versions(ledger: Ledger) -> dict[str, str]:
    return {name: refusal.version for name, refusal in ledger.rejected.items()}


def _match(
    converter: Converter,
    tasks: Sequence[IngestTask],
    ledger: Ledger,
    staged: Summaries,
    refused: Mapping[str, Refusal],
) -> Ledger:
    """Return the ledger with the converted tasks, and drop or restore the episodes that went or came back."""
    out = converter.out
    matcher = Matcher(out, converter.card, converter.source, ledger, tasks, staged, refused)
    ledger, newly_gone = matcher.match()
    returned = matcher.returned
    if not newly_gone and not returned:
        return ledger
    edits = Edits.read(out)
    changes = {number: {"dropped": True} for number in newly_gone}
    changes |= {number: {"dropped": False} for number in returned if ledger.gone[number]}
    edits.changed(changes).write(out)
    gone = {number: by_ingest for number, by_ingest in ledger.gone.items() if number not in returned}
    return ledger.but(gone=gone | {number: not edits.of(number).dropped for number in newly_gone})


def _notes_on_edits(out: Path, before: Ledger, after: Ledger, staged: Summaries) -> list[str]:
    """Return a sentence for each edited episode that has been converted again with another length."""
    edits = Edits.read(out)
    notes = []
    for number, versions in enumerate(zip(before.episodes.values(), after.episodes.values(), strict=False)):
        old_length, new_length = (staged[version].length for version in versions)
        if old_length != new_length and number in edits.episodes:
            notes.append(
                f"Episode {number} was edited when it had {old_length} frames, and its recording now has "
                f"{new_length}. The edits stay, so check them with `embodia view`."
            )
    return notes


def spread(converter: Converter, tasks: Sequence[IngestTask], workers: int | None) -> Iterator[Outcome]:
    """Convert the episodes on Ray, or on this machine if they are few. A crash costs only its episode."""
    return map_episodes(converter, tasks, sum(task.size for task in tasks), workers, _crashed)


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


def _refuse_misfits(
    converter: Converter, converted: Mapping[str, str], ledger: Ledger, staged: Summaries
) -> dict[str, Refusal]:
    """Refuse the new episodes whose shape is not the usual one. `converted` holds their versions, by name.

    The usual shape is the most common in the data set so far, or among the new episodes if it is empty.
    """
    if not converted:
        return {}
    reference = [staged[version] for version in (ledger.episodes or converted).values()]
    episodes = {name: staged[version] for name, version in converted.items()}
    usual = usual_shape(reference)
    shown = _shown_sizes(converter.out, reference[0]) if ledger.card_is_inherited and ledger.episodes else []
    has_labels = any(episode.labels for episode in reference)  # version 0.1.0 staged none
    reasons = names.misordered(converter.card, episodes, reference if has_labels else episodes.values())
    for name, episode in episodes.items():
        for key, own in shape(episode).items():
            if own != usual.get(key, own) and own not in shown:
                reasons[name] = f"it has {own}, and the others {usual[key]}."
                break
    return {name: Refusal(version=converted[name], reason=reason) for name, reason in reasons.items()}


def usual_shape(episodes: Sequence[Staged]) -> dict[str, str]:
    """Return the most common `shape` among episodes."""
    counts = Counter(tuple(shape(episode).items()) for episode in episodes)
    most_common, _ = counts.most_common(1)[0]
    return dict(most_common)


def shape(episode: Staged) -> dict[str, str]:
    """Describe in phrases what all episodes must share: each camera's size and each stream's width.

    A stream of another width has its columns in other places.
    """
    phrases = {}
    for name, camera in episode.cameras.items():
        phrases[f"camera {name}"] = _size_phrase(
            name, camera.info["video.height"], camera.info["video.width"]
        )
    for name, width in episode.widths.items():
        phrases[f"stream {name}"] = f"{width} values a row in '{name}'"
    return phrases


def _shown_sizes(out: Path, first: Staged) -> list[str]:
    """Describe the sizes at which the first episode is shown. Version 0.1.0 stored turned videos sideways."""
    phrases = []
    for name, camera in first.cameras.items():
        stored = (camera.info["video.height"], camera.info["video.width"])
        phrases.append(_size_phrase(name, *decoding.shown_size(out / video_name(name, 0), stored)))
    return phrases


def _size_phrase(camera: str, height: int, width: int) -> str:
    return f"{width}x{height} pictures from {camera}"
