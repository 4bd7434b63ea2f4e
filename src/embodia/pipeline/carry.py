"""A new folder takes over what earlier ones hold of its work, and leaves them as they are."""

from collections.abc import Collection, Sequence
from pathlib import Path

from embodia.datasets import layout
from embodia.datasets.convert import staging
from embodia.datasets.convert.ledger import Ledger, staged_folder
from embodia.datasets.episode import IMAGES
from embodia.eval import results
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.results import Row
from embodia.platform.storage.files import Journal, each, link, parse_stored


def episodes(earlier: Sequence[Path], versions: Collection[str], out: Path) -> None:
    """Stages those that are converted already, so that ingest converts only the rest."""
    holders: dict[str, tuple[Path, int | None]] = {}
    for root in earlier:
        numbers = {version: number for number, version in enumerate(Ledger.read(root).episodes.values())}
        holders |= {version: (root, numbers.get(version)) for version in _staged(root) if version in versions}

    def stage(version: str) -> None:
        (root, number), target = holders[version], staged_folder(out, version)
        if staging.is_staged(target) or not (
            episode := staging.staged(folder := staged_folder(root, version))
        ):
            return
        files = {f"{name}.mp4": _video(root, folder, name, number) for name in episode.cameras}
        files |= {name: folder / name for name in (staging.ARRAYS, staging.SUMMARY)}  # the summary comes last
        if all(file.exists() for file in files.values()):
            for name, file in files.items():
                link(file, target / name)

    each(stage, holders, out)


def _staged(root: Path) -> list[str]:
    return [folder.name for folder in staged_folder(root, "any").parent.glob("*")]


def _video(root: Path, staged: Path, camera: str, number: int | None) -> Path:
    """It moves out of the staged episode when the data set is put together."""
    if number is None or (staged / f"{camera}.mp4").exists():
        return staged / f"{camera}.mp4"
    chunk, file = divmod(number, layout.FILES_PER_CHUNK)
    return root / layout.VIDEO.format(video_key=IMAGES + camera, chunk_index=chunk, file_index=file)


def played(earlier: Sequence[Path], identities: Collection[str], arena: ResolvedSuite, out: Path) -> None:
    """From the one folder that has the most of them, as two may have run on different back ends."""

    def wanted(root: Path) -> list[Row]:
        rows = (parse_stored(root / results.ROWS, row, Row) for row in Journal(root / results.ROWS).unread())
        return [
            row
            for row in rows
            if row.identity in identities and (row.task, row.variation) in arena.cells
            if sum(row.block) <= arena.suite.seeds.stop
        ]

    if (out / results.ROWS).exists():
        return
    root, rows = max(
        ((root, wanted(root)) for root in earlier), key=lambda one: len(one[1]), default=(out, [])
    )
    if not rows:
        return
    places = {row.place for row in rows}
    files = {results.actions_file(root, place): results.actions_file(out, place) for place in places}
    files |= {results.video_file(root, row): results.video_file(out, row) for row in rows}
    each(lambda file: link(file, files[file]) if file.exists() else None, files, out)
    Journal(out / results.LOG).rewrite(
        [
            entry.model_dump(exclude_none=True)
            for entry in results.Ledger(root).entries
            if entry.setup and (entry.identity, entry.task, entry.variation, entry.first_seed) in places
        ]
    )
    Journal(out / results.ROWS).rewrite([row.model_dump() for row in rows])
