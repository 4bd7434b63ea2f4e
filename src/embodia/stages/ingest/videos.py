"""This module finds a finished data set's damaged videos, and makes them again from the recordings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import av

from embodia.datasets.card import Card
from embodia.datasets.convert.ledger import IngestTask, Ledger, is_from, staged_folder, video_name
from embodia.datasets.convert.staging import Staged
from embodia.datasets.edits import Edits
from embodia.errors import InputError
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import move, remove
from embodia.platform.storage.output import scratch
from embodia.stages.ingest import assembling, converting
from embodia.stages.ingest.checksums import Checksums
from embodia.stages.ingest.converting import Converter
from embodia.stages.ingest.workers import check_episodes

# H.264 and HEVC never hold so many zeros in a row, but a decoder may hide them behind made-up pixels.
_ZEROS = bytes(16)
_NAMED = 3  # files in a note

type OpenSource = Callable[[str], tuple[Converter, Sequence[IngestTask]]]  # given a source's location


@dataclass(frozen=True)
class Video:
    """A video is the file with one camera's pictures of one episode."""

    camera: str
    number: int  # the episode's

    @property
    def name(self) -> str:
        """The file's path in the data set."""
        return video_name(self.camera, self.number)


@dataclass
class Review:
    """A review says what was found in the videos, and what was done about it."""

    notes: list[str] = field(default_factory=list)
    mended: bool = False
    failure: str | None = None  # why a video that training needs is still damaged


def review(out: Path, ledger: Ledger, card: Card, open_source: OpenSource, workers: int | None) -> Review:
    """Make the damaged and missing videos again. No table changes, so the fingerprint stays."""
    result = Review()
    damaged, replaced = _find_damage(out, ledger, card, workers)
    if replaced:
        result.notes.append(
            f"Kept what was replaced outside Embodia: {_listed(replaced)}. "
            "Delete a video to have it made again."
        )
    if not damaged:
        return result
    names = list(ledger.episodes)
    causes: dict[Video, str] = {}
    mended: list[Video] = []
    for source in ledger.sources:
        own = [video for video in damaged if is_from(names[video.number], source) and video not in mended]
        if own:
            causes |= _mend(own, ledger, source, open_source, workers)
            mended += [video for video in own if video not in causes]
    if mended:
        checksums = Checksums(out)
        checksums.accept(video.name for video in mended)
        checksums.save()
        result.mended = True
        result.notes.append(f"Mended what was damaged or missing: {_listed(mended)}.")
    edits = Edits.read(out)
    needed = [video for video in causes if not edits.of(video.number).dropped]
    if needed:
        numbers = ",".join(map(str, sorted({video.number for video in needed})))
        result.failure = (
            f"{out / needed[0].name} is damaged or missing, and cannot be made again: {causes[needed[0]]} "
            f"Restore the file or its recording, or do without: "
            f"embodia edit {out} --episodes {numbers} --drop"
        )
    return result


def _listed(videos: Sequence[Video]) -> str:
    more = f" and {len(videos) - _NAMED} more videos" if len(videos) > _NAMED else ""
    return ", ".join(video.name for video in videos[:_NAMED]) + more


def _find_damage(
    out: Path, ledger: Ledger, card: Card, workers: int | None
) -> tuple[list[Video], list[Video]]:
    """Return the damaged videos, and the sound ones that another program has put in the place of ours."""
    versions = list(ledger.episodes.values())
    videos = [Video(camera.name, number) for number in range(len(versions)) for camera in card.cameras]
    checksums = Checksums(out)
    suspect_names = set(checksums.suspects(video.name for video in videos))
    suspects = [video for video in videos if video.name in suspect_names]
    undecided: dict[int, list[Video]] = {}  # by episode
    for video in suspects:
        if video.name in checksums.present and not checksums.was_overwritten_in_part(video.name):
            undecided.setdefault(video.number, []).append(video)
    staged = assembling.read_staged(out, [versions[number] for number in undecided])
    jobs = [_Playback(out, own, staged[versions[number]].length) for number, own in undecided.items()]
    size = sum(checksums.present[video.name][0] for job in jobs for video in job.videos)
    results = check_episodes(_Playback.sound_videos, jobs, size, workers, crashed=lambda _: [])
    sound = {video for own in results for video in own}
    replaced = [video for video in suspects if video in sound and checksums.has_other_size(video.name)]
    checksums.accept(video.name for video in sound)
    checksums.save()
    return [video for video in suspects if video not in sound], replaced


@dataclass(frozen=True)
class _Playback:
    """A playback is the job of decoding some videos of one episode, which has `frames` frames."""

    out: Path
    videos: list[Video]
    frames: int

    def sound_videos(self) -> list[Video]:
        """Return the videos that decode to their end without a fault."""
        return [video for video in self.videos if self._plays(self.out / video.name)]

    def _plays(self, path: Path) -> bool:
        frames = 0
        try:
            with open_seekable(path) as file, av.open(file, "r", "mp4") as container:
                stream = container.streams.video[0]
                stream.codec_context.options = {"err_detect": "explode"}
                stream.thread_count = 1  # there is a worker on every core
                forbids_zeros = stream.codec_context.name in ("h264", "hevc")
                for packet in container.demux(stream):
                    if packet.is_corrupt or (forbids_zeros and _ZEROS in bytes(packet)):
                        return False
                    frames += sum(not frame.is_corrupt for frame in stream.decode(packet))
        except (av.FFmpegError, IndexError):
            return False
        return frames == self.frames


def _mend(
    videos: Iterable[Video], ledger: Ledger, source: str, open_source: OpenSource, workers: int | None
) -> dict[Video, str]:
    """Make videos of one source's episodes again, and return the cause for each that cannot be made."""
    try:
        converter, tasks = open_source(source)
    except InputError as error:
        return dict.fromkeys(videos, str(error))
    out = converter.out
    episodes = list(ledger.episodes.items())
    wanted = {episodes[video.number][0] for video in videos}
    by_name = {task.name: task for task in tasks if task.name in wanted}

    # The episodes are staged apart, as the numbers of an earlier release must stay as they are.
    apart = scratch(out) / "mending"
    remove(apart)
    Ledger().write(apart)
    refusals = dict(converting.spread(replace(converter, out=apart), list(by_name.values()), workers))
    causes = {}
    for video in videos:
        name, version = episodes[video.number]
        refusal = refusals.get(name)
        if name not in by_name or refusal:
            causes[video] = f"{name}: {refusal.reason}" if refusal else f"{name} is gone."
            continue
        new_version = by_name[name].version
        stored = assembling.read_staged(out, [version])[version]
        made = assembling.read_staged(apart, [new_version])[new_version]
        is_same_recording = new_version == version or made.digest == stored.digest
        if is_same_recording and _extent(made, video.camera) == _extent(stored, video.camera):
            move(staged_folder(apart, new_version) / f"{video.camera}.mp4", out / video.name)
        else:
            causes[video] = f"{name} does not give the stored episode any more."
    remove(apart)
    return causes


def _extent(episode: Staged, camera: str) -> tuple[int, set[int]]:
    """Return an episode's length and the sides of its pictures, which version 0.1.0 may have swapped."""
    info = episode.cameras[camera].info
    return episode.length, {info["video.width"], info["video.height"]}
