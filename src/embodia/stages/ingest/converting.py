"""This module converts episodes in parallel, and then assembles them into a data set."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
from embodia.datasets.convert.sources import Recordings, none_usable
from embodia.datasets.convert.staging import Staged
from embodia.datasets.episode import CRASHED, BadEpisode
from embodia.datasets.layout import Rejection, SideFile
from embodia.errors import InputError
from embodia.platform import cluster, progress
from embodia.platform.cluster import forking, stream
from embodia.platform.redaction import public_address, redacted
from embodia.platform.storage.files import (
    check_shared,
    each,
    remove,
    write_json,
)
from embodia.platform.storage.output import scratch, writing

# So little is done here before Ray would have started.
_FEW_EPISODES, _FEW_BYTES = 8, 64 << 20

type Outcome = tuple[str, Refusal | None]  # a job's name, and why it was set aside
type Spread = Callable[[Converter, Sequence[IngestTask]], Iterator[Outcome]]  # like `map`, in any order


@dataclass(frozen=True)
class Converter:
    """What a worker runs: it stages one episode, or says why not."""

    recordings: Recordings
    card: Card
    out: Path

    def __call__(self, job: IngestTask) -> Outcome:
        check_shared(self.out / LEDGER)
        folder = staged_folder(self.out, job.version)
        try:
            with writing(self.out), self.recordings.open(job.entry) as recording:
                episode = mapping.to_episode(recording, self.card)
                staging.stage(episode, job.name, self.card.fps, folder, self.card.encoding)
        except BadEpisode as error:
            return job.name, Refusal(version=job.version, reason=redacted(str(error)))
        return job.name, None


def convert(
    converter: Converter, jobs: Sequence[IngestTask], ledger: Ledger, spread: Spread, strict: bool = False
) -> None:
    """Adds `jobs` to the episodes in `ledger`. One that is there already keeps its place."""
    out, card = converter.out, converter.card
    write_json(scratch(out) / "begun.json", {})  # from now on the folder is bound to this card
    ledger.write(out)
    refused = _stage_all(converter, jobs, spread, strict)
    added = {job.name: job.version for job in jobs if job.name not in refused}
    versions = [*ledger.episodes.values(), *added.values()]
    summaries = dict(zip(versions, each(partial(_summary_of, out), versions, out), strict=True))
    shapes = Counter(_shape(summaries[version]) for version in (ledger.episodes or added).values())
    for name, version in list(added.items()):
        for own, usual in zip(_shape(summaries[version]), shapes.most_common(1)[0][0], strict=True):
            if own != usual and name in added:
                del added[name]
                refused[name] = Refusal(version=version, reason=f"it has {own}, and the others {usual}.")
    refused = {job.name: refused[job.name] for job in jobs if job.name in refused}
    if strict:
        refuse_any(refused)
    if not added and not ledger.episodes:
        remove(scratch(out))  # nothing was made, so the folder is free for another attempt
        Ledger().write(out)
        name, refusal = next(iter(refused.items()))
        raise none_usable(converter.recordings.reader.source, f"{name}: {refusal.reason}")

    rejected = {name: refusal for name, refusal in ledger.rejected.items() if name not in added} | refused
    ledger = ledger.model_copy(update={"episodes": ledger.episodes | added, "rejected": rejected})
    episodes = [(staged_folder(out, version), summaries[version]) for version in ledger.episodes.values()]
    side_file = SideFile(
        embodiment=card.embodiment,
        card=card.model_copy(
            update={"droid_labels": card.droid_labels and public_address(card.droid_labels)}
        ),
        rejected=tuple(Rejection(source=name, reason=refusal.reason) for name, refusal in rejected.items()),
        notes=Counter(note for _, episode in episodes for note in dict.fromkeys(episode.notes)),
    )
    (out / layout.INFO).unlink(missing_ok=True)  # unfinished from here on, so a kill is followed by a rebuild
    SourceFiles.add(out, str(converter.recordings.reader.source), (job for job in jobs if job.name in added))
    ledger.write(out)
    remove_unused(out, ledger)
    writer.assemble(out, episodes, side_file)


def spread(converter: Converter, jobs: Sequence[IngestTask], workers: int | None) -> Iterator[Outcome]:
    few = len(jobs) <= _FEW_EPISODES and sum(job.size for job in jobs) <= _FEW_BYTES
    if not jobs or (few and workers is None and cluster.is_private()):
        return forking.map_apart(converter, jobs, crashed=_crashed)
    return stream.map_stream(converter, jobs, workers, crashed=_crashed)


def _crashed(job: IngestTask) -> Outcome:
    """Under no version, so that it is tried again next time: the machine may have been at fault."""
    return job.name, Refusal(version="", reason=CRASHED)


def _stage_all(
    converter: Converter, jobs: Sequence[IngestTask], spread: Spread, strict: bool
) -> dict[str, Refusal]:
    out = converter.out
    staged = each(staging.is_staged, [staged_folder(out, job.version) for job in jobs], out)
    todo = [job for job, done in zip(jobs, staged, strict=True) if not done]
    refused = {}
    with progress.bar("ingest", len(jobs)) as report:
        for done, (name, refusal) in enumerate(spread(converter, todo), start=len(jobs) - len(todo) + 1):
            if refusal:
                refused[name] = refusal
            if strict:
                refuse_any(refused)
            report(done)
    return refused


def refuse_any(refused: Mapping[str, Refusal]) -> None:
    for name, refusal in refused.items():
        raise InputError(f"{name}: {refusal.reason} Without --strict it is set aside.")


def _summary_of(out: Path, version: str) -> Staged:
    if episode := staging.staged(staged_folder(out, version)):
        return episode
    raise InputError(
        f"{staged_folder(out, version)} is gone, so {out} cannot be changed. Choose another folder."
    )


def _shape(episode: Staged) -> tuple[str, ...]:
    """What all episodes must share. A stream of another width has its columns in other places."""
    sizes = {name: f"{c.info['video.width']}x{c.info['video.height']}" for name, c in episode.cameras.items()}
    widths = (f"{width} values a row in '{name}'" for name, width in episode.widths.items())
    return *(f"{size} pictures from {name}" for name, size in sizes.items()), *widths
