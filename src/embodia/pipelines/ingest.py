"""The ingest stage: recordings become a LeRobot v3 data set."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from embodia.datasets import layout, staging, writer
from embodia.datasets.card import Card
from embodia.datasets.episode import BadEpisode
from embodia.datasets.layout import Rejection, SideFile
from embodia.datasets.readers import Entry, Reader, open_source
from embodia.datasets.staging import Staged
from embodia.errors import InputError
from embodia.pipelines.output import StageResult, claim, fingerprint, scratch
from embodia.platform import cluster, progress, settings, tracking
from embodia.platform.files import existing, read_json, read_stored


def ingest(
    source: str | Path,
    out: str | Path,
    *,
    card: str | None = None,
    task: str | None = None,
    fps: float | None = None,
    limit: int | None = None,
    strict: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> StageResult:
    source = existing(source, "a folder or file of recordings")
    if Path(out).expanduser().resolve().is_relative_to(source):
        raise InputError(f"{out} lies inside the source, which is never written. Choose a folder outside it.")
    if overrides and not card:
        raise InputError("--set changes the keys of a card. Name the card with --card.")
    reader = open_source(source, settings.load("card", card, Card, overrides) if card else None)
    if fps is not None:
        reader.card = reader.card.model_copy(update={"fps": fps})
    entries = reader.episodes()[:limit]
    if not entries:
        raise InputError(f"{source} holds no episode. Check that its files were copied whole.")
    request = {
        "source": source,
        "source fingerprint": fingerprint(entry.file for entry in entries),
        "episodes": len(entries),
        "card": reader.card.model_dump(),
        "task": task,
    }
    with claim(out, "ingest", request) as out:
        reused = (out / layout.INFO).exists()
        if not reused:
            with tracking.run("ingest", request | {"out": out}) as run:
                _convert(EpisodeConverter(reader, task, scratch(out)), entries, out, strict)
                summary = _summary(out)
                run.log_metrics([(0, summary | {"rejected": len(summary["rejected"])})])
        return StageResult(out, reused, _summary(out))


@dataclass(frozen=True)
class EpisodeConverter:
    """What a worker runs: it stages one episode, or says why not."""

    reader: Reader
    task: str | None
    folder: Path

    def __call__(self, numbered: tuple[int, Entry]) -> tuple[int, Rejection | None]:
        number, entry = numbered
        source = f"{entry.file}: {entry.label}"
        try:
            episode = self.reader.open(entry)
            episode = replace(episode, task=episode.task or self.task or "")
            staging.stage(episode, source, self.reader.card.fps, self.folder / str(number))
        except BadEpisode as error:
            return number, Rejection(source=source, reason=str(error))
        return number, None


def _convert(converter: EpisodeConverter, entries: list[Entry], out: Path, strict: bool) -> None:
    folders = [converter.folder / str(number) for number in range(len(entries))]
    todo = [(n, entry) for n, entry in enumerate(entries) if staging.staged(folders[n]) is None]
    rejected: dict[int, Rejection] = {}
    with progress.bar("ingest", len(entries)) as report:
        results = cluster.map_stream(converter, todo) if todo else ()
        for done, (number, rejection) in enumerate(results, start=len(entries) - len(todo) + 1):
            if rejection:
                rejected[number] = rejection
            report(done)

    kept: list[tuple[Path, Staged]] = []
    for number, folder in enumerate(folders):
        if episode := staging.staged(folder):
            if kept and _sizes(episode) != _sizes(kept[0][1]):
                reason = f"its pictures are {_sizes(episode)}, and the first episode's {_sizes(kept[0][1])}."
                rejected[number] = Rejection(source=episode.source, reason=reason)
            else:
                kept.append((folder, episode))
    rejections = tuple(rejected[number] for number in sorted(rejected))
    if not kept:
        shutil.rmtree(converter.folder, ignore_errors=True)
        raise InputError(f"No episode can be used. The first, {rejections[0].source}: {rejections[0].reason}")
    if strict and rejections:
        raise InputError(f"{rejections[0].source}: {rejections[0].reason} Without --strict it is set aside.")
    writer.assemble(out, kept, SideFile(embodiment=converter.reader.card.embodiment, rejected=rejections))
    shutil.rmtree(converter.folder)


def _sizes(episode: Staged) -> str:
    return ", ".join(f"{c.info['video.width']}x{c.info['video.height']}" for c in episode.cameras.values())


def _summary(out: Path) -> dict[str, Any]:
    info, side_file = read_json(out / layout.INFO), read_stored(out / layout.SIDE_FILE, SideFile)
    rejected = [rejection.model_dump() for rejection in side_file.rejected]
    return {"episodes": info["total_episodes"], "frames": info["total_frames"], "rejected": rejected}
