"""This module fills a stage's new folder with the work that its earlier folders already hold.

Files are linked where the disk allows it, and the earlier folders are left as they are.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from embodia.datasets.convert import staging
from embodia.datasets.convert.ledger import Ledger, staged_folder, staged_versions, video_name
from embodia.eval import results
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.results import Row
from embodia.platform.storage.files import Journal, each, link, parse_stored
from embodia.stages.evaluate import predicting


def converted_episodes(earlier: Sequence[Path], versions: Collection[str], out: Path) -> None:
    """Stage in `out` the episodes that are converted already, so that ingest converts only the rest."""
    # For each version: the data set that staged it, and its index there if it was assembled.
    locations: dict[str, tuple[Path, int | None]] = {}
    for root in earlier:
        ledger = Ledger.read(root)
        indices = {version: index for index, version in enumerate(ledger.episodes.values())}
        for version in staged_versions(root):
            if version in versions and version not in ledger.inherited:  # an earlier release read otherwise
                locations[version] = (root, indices.get(version))

    def link_episode(version: str) -> None:
        root, index = locations[version]
        source = staged_folder(root, version)
        target = staged_folder(out, version)
        if staging.is_staged(target):
            return
        episode = staging.read_summary(source)
        if not episode:
            return
        files = {f"{camera}.mp4": _video_file(root, source, camera, index) for camera in episode.cameras}
        files[staging.ARRAYS] = source / staging.ARRAYS
        files[staging.SUMMARY] = source / staging.SUMMARY  # last, because it marks the episode as staged
        if all(file.exists() for file in files.values()):
            for name, file in files.items():
                link(file, target / name)

    each(link_episode, locations, out)


def _video_file(root: Path, staged: Path, camera: str, episode_index: int | None) -> Path:
    """Find an episode's video, which moves out of its staged folder when the data set is assembled."""
    staged_video = staged / f"{camera}.mp4"
    if episode_index is None or staged_video.exists():
        return staged_video
    return root / video_name(camera, episode_index)


def predictions(earlier: Sequence[Path], identities: Collection[str], out: Path) -> None:
    """Give `out` these policies' predictions of recorded episodes. Those of changed episodes go unused."""
    sources = {}
    for root in earlier:
        for identity in identities:
            for file in (root / predicting.FOLDER / identity).glob("*.safetensors"):
                sources[out / predicting.FOLDER / identity / file.name] = file
    each(lambda target: link(sources[target], target), sources, out)


def evaluated_episodes(
    earlier: Sequence[Path], identities: Collection[str], suite: ResolvedSuite, out: Path
) -> None:
    """Give `out` the episodes that these policies have already run in this suite.

    All come from the one folder that has the most, because two folders may have used different back ends.
    """
    if not earlier or (out / results.ROWS).exists():
        return
    rows_by_folder = {root: _usable_rows(root, identities, suite) for root in earlier}
    root = max(rows_by_folder, key=lambda folder: len(rows_by_folder[folder]))
    rows = rows_by_folder[root]
    if not rows:
        return

    blocks = {row.block_key for row in rows}
    targets = {results.actions_file(root, block): results.actions_file(out, block) for block in blocks}
    targets |= {results.video_file(root, row): results.video_file(out, row) for row in rows}

    def link_if_present(file: Path) -> None:
        if file.exists():
            link(file, targets[file])

    each(link_if_present, targets, out)
    log_entries = [
        entry.model_dump(exclude_none=True)
        for entry in results.Ledger(root).entries
        if entry.setup and (entry.identity, entry.task, entry.variation, entry.first_seed) in blocks
    ]
    Journal(out / results.LOG).rewrite(log_entries)
    Journal(out / results.ROWS).rewrite([row.model_dump() for row in rows])


def _usable_rows(root: Path, identities: Collection[str], suite: ResolvedSuite) -> list[Row]:
    """Return a folder's rows that are of these policies, and whose whole block lies within the suite."""
    file = root / results.ROWS
    usable = []
    for values in Journal(file).unread():
        row = parse_stored(file, values, Row)
        first_seed, block_size = row.block
        if (
            row.identity in identities
            and (row.task, row.variation) in suite.cells
            and first_seed + block_size <= suite.suite.seeds.stop
        ):
            usable.append(row)
    return usable
