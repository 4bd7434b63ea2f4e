"""The ingest stage: recordings become a LeRobot v3 data set."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from embodia.datasets import layout
from embodia.datasets.card import Card
from embodia.datasets.convert import draft, mapping, staging, writer
from embodia.datasets.convert.ledger import (
    LEDGER,
    IngestTask,
    Ledger,
    Refusal,
    SourceFiles,
    list_jobs,
    remove_unused,
    staged_folder,
)
from embodia.datasets.convert.sources import Recordings, none_usable, open_source
from embodia.datasets.convert.staging import Staged
from embodia.datasets.dataset import fingerprint
from embodia.datasets.episode import CRASHED, BadEpisode
from embodia.datasets.layout import Rejection, SideFile
from embodia.errors import InputError
from embodia.platform import cluster, progress, tracking
from embodia.platform.cluster import forking, stream
from embodia.platform.redaction import public_address, redacted
from embodia.platform.storage import Source
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import (
    check_shared,
    each,
    is_remote,
    location,
    read_json,
    read_stored,
    remove,
    write_json,
)
from embodia.platform.storage.output import StageResult, claim, scratch, writing

# So little is done here before Ray would have started.
_FEW_EPISODES, _FEW_BYTES = 8, 64 << 20

type Outcome = tuple[str, Refusal | None]  # a job's name, and why it was set aside
type Spread = Callable[[Converter, Sequence[IngestTask]], Iterator[Outcome]]  # like `map`, in any order


def ingest(
    source: str | Path,
    out: str | Path,
    *,
    card: str | None = None,
    task: str | None = None,
    fps: float | None = None,
    limit: int | None = None,
    strict: bool = False,
    append: bool = False,
    workers: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> StageResult:
    folder, out = finished_source(source), location(out)
    if folder.holds(out):
        raise InputError(f"{out} lies inside the source, which is never written. Choose a folder outside it.")
    with writing(out):
        recordings = open_source(folder, card, {**(overrides or {}), **({"fps": fps} if fps else {})}, task)
        if recordings.card is None:
            raise draft.ask_for_card(recordings, _draft_path(out), fps)
        jobs = list_jobs(recordings, limit)
        request = {"card": recordings.card.model_dump(exclude={"assumed", "droid_labels"})}
        with claim(out, "ingest", request) as out:
            ledger = _continued(Ledger.read(out), recordings, out, append, limit)
            todo = [job for job in jobs if not ledger.settles(job)]
            reused = not todo and (out / layout.INFO).exists()
            if strict:
                settled = {job.name for job in jobs if ledger.settles(job)}
                _refuse_any({name: why for name, why in ledger.rejected.items() if name in settled})
            if not reused:
                with tracking.run(
                    "ingest", request | {"source": str(folder), "task": task, "out": out}
                ) as run:
                    converter = Converter(recordings, recordings.card, out)
                    convert(converter, todo, ledger, partial(spread, workers=workers), strict)
                    summary = _summary(out)
                    counts = {key: summary[key] for key in ("episodes", "frames")}
                    about = {
                        "location": str(out),
                        "fingerprint": fingerprint(out),
                        "sources": [*ledger.sources],
                    }
                    run.log_dataset(about | counts, "output")
                    run.log_metrics([(0, counts | {"rejected": len(summary["rejected"])})])
            return StageResult(out, reused, _summary(out))


def _draft_path(out: Path) -> Path:
    """On this machine, where it can be edited."""
    return (Path.cwd() if is_remote(out) else out.parent) / f"{out.name}.card.yaml"


def finished_source(name: str | Path) -> Source:
    source = Source(name)
    if source.may_be_ours and source.exists(LEDGER) and not source.exists(layout.INFO):
        raise InputError(f"{source} is an unfinished data set. Repeat its `embodia ingest` to finish it.")
    return source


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
        _refuse_any(refused)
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
                _refuse_any(refused)
            report(done)
    return refused


def _continued(ledger: Ledger, recordings: Recordings, out: Path, append: bool, limit: int | None) -> Ledger:
    source = str(recordings.reader.source)
    if ledger.sources and source not in ledger.sources and not append:
        raise InputError(
            f"{out} holds other work: the episodes of {next(iter(ledger.sources))}. "
            "Add --append to put these after them, or choose another folder."
        )
    if limit and list(ledger.sources) == [source] and len(ledger.episodes) > limit:
        raise InputError(
            f"{out} holds {len(ledger.episodes)} episodes already. Choose another folder for fewer."
        )
    if (task := ledger.sources.get(source)) and task != recordings.task:
        raise InputError(
            f"{out} holds other work: its --task was '{task}'. Repeat that, or choose another folder."
        )
    return ledger.model_copy(update={"sources": ledger.sources | {source: recordings.task}})


def _refuse_any(refused: Mapping[str, Refusal]) -> None:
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


def _summary(out: Path) -> dict[str, Any]:
    info, side_file = read_json(out / layout.INFO), read_stored(out / layout.SIDE_FILE, SideFile)
    with open_seekable(out / layout.EPISODES.format(chunk_index=0, file_index=0)) as file:
        episodes = pq.ParquetFile(file).read(["findings", "skew"], use_threads=False)
    total = info["total_episodes"]
    notes = side_file.card.doubts() if side_file.card else []
    return {
        "episodes": total,
        "frames": info["total_frames"],
        "rejected": [rejection.model_dump() for rejection in side_file.rejected],
        "findings": dict(Counter(name for names in episodes["findings"].to_pylist() for name in names)),
        "worst_skew": max(episodes["skew"].drop_null().to_pylist(), default=None),
        "notes": notes
        + [f"In {count} of {total} episodes: {note}" for note, count in side_file.notes.items()],
    }
