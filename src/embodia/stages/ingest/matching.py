"""This module gives converted episodes their numbers in a data set that may hold them already.

A name does not always identify an episode: LeRobot's tools number the rest anew when one is deleted. So an
episode is looked for by its numbers first, and by its name only after that.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from embodia.datasets.card import Card
from embodia.datasets.convert.ledger import IngestTask, Ledger, Refusal, is_from, staged_folder, video_name
from embodia.stages.ingest import likeness
from embodia.stages.ingest.assembling import Summaries, read_arrays

_NEIGHBOURS_TRIED = 8


def lists_its_episodes(card: Card) -> bool:
    """Tell whether a format's metadata lists the episodes, so that one is deleted if it is not listed.

    In any other format, a file that is not there may only have been moved away to make room.
    """
    return card.format == "lerobot"


class Matcher:
    """A matcher finds the episodes of one source among those that the data set at `out` holds from it.

    `tasks` are all that the source lists, `staged` has every episode that is held or newly converted, and
    `refused` says which tasks have just been set aside.
    """

    def __init__(
        self,
        out: Path,
        card: Card,
        source: str,
        ledger: Ledger,
        tasks: Sequence[IngestTask],
        staged: Summaries,
        refused: Mapping[str, Refusal],
    ) -> None:
        self._out = out
        self._card = card
        self._source = source
        self._ledger = ledger
        self._tasks = tasks
        self._staged = staged
        self._refused = refused
        self._names = list(ledger.episodes)
        self._versions = list(ledger.episodes.values())
        self._held = ledger.held_from(source)
        self._thumbnails: dict[str, list[np.ndarray]] = {}  # by version
        self._numbers: dict[str, int] = {}  # the number that each task has been matched with, by its name
        self._free = {number for number, name in enumerate(self._names) if is_from(name, source)}

    def match(self) -> tuple[Ledger, list[int]]:
        """Return the ledger with the converted tasks in it, and the numbers of the episodes that are gone."""
        by_version = {self._versions[number]: number for number in self._free}
        for task in self._tasks:
            if task.version in by_version:
                self._take(task, by_version[task.version])
        self._match_equal_numbers()
        self._match_changed()
        gone = self._gone()
        return self._ledger.but(episodes=self._episodes(gone), rejected=self._rejected()), gone

    @property
    def returned(self) -> list[int]:
        """The numbers of the episodes that were gone, and that the source has again."""
        return [number for number in self._numbers.values() if number in self._ledger.gone]

    def _take(self, task: IngestTask, number: int) -> None:
        self._numbers[task.name] = number
        self._free.remove(number)

    def _unmatched(self) -> Iterator[tuple[IngestTask, int]]:
        """Yield each task without a number, with the last number that a task before it has, or else -1."""
        previous = -1
        for task in self._tasks:
            if task.name not in self._numbers:
                yield task, previous
            previous = self._numbers.get(task.name, previous)

    def _converted(self) -> Iterator[tuple[IngestTask, int]]:
        """Yield what `_unmatched` does, without the tasks that are set aside."""
        for task, previous in self._unmatched():
            if task.version in self._staged and task.name not in self._refused:
                yield task, previous

    def _match_equal_numbers(self) -> None:
        """Match tasks with the episodes that have the same actions and states."""
        by_digest = defaultdict(list)
        for number in sorted(self._free):
            by_digest[self._staged[self._versions[number]].digest].append(number)
        for task, previous in self._converted():
            equals = by_digest[self._staged[task.version].digest]
            if equals:
                number = self._likeliest(task, previous, equals)
                equals.remove(number)
                self._take(task, number)

    def _likeliest(self, task: IngestTask, previous: int, equals: Sequence[int]) -> int:
        """Choose among duplicates by their pictures, their task text, and then their place in the order."""
        if len(equals) == 1:
            return equals[0]
        text = self._staged[task.version].task

        def rank(number: int) -> tuple[bool, ...]:
            has_other_text = self._staged[self._versions[number]].task != text
            is_gone = number in self._ledger.gone
            return has_other_text, is_gone, number < previous, self._names[number] != task.name

        ranked = sorted(equals, key=rank)
        return next((number for number in ranked if self._looks_like(task, number)), ranked[0])

    def _match_changed(self) -> None:
        """Match tasks with the episodes that they are changed copies of."""
        for task, previous in self._converted():
            namesake = self._held.get(task.name)
            if not lists_its_episodes(self._card):
                if namesake is not None and namesake in self._free:
                    self._take(task, namesake)
                continue
            # Episodes just before it may have been deleted at the same time.
            candidates = [*range(previous + 1, previous + 1 + _NEIGHBOURS_TRIED)]
            for number in dict.fromkeys(candidates if namesake is None else [namesake, *candidates]):
                is_free = number in self._free and number not in self._ledger.gone
                if is_free and self._is_changed_copy(task, number):
                    self._take(task, number)
                    break

    def _is_changed_copy(self, task: IngestTask, number: int) -> bool:
        """Tell whether a task is an episode with other numbers or another length, and no new recording."""
        version = self._versions[number]
        has_same_length = self._staged[task.version].length == self._staged[version].length
        if has_same_length and self._card.cameras:
            return self._looks_like(task, number)
        new = read_arrays(self._out, task.version)
        old = read_arrays(self._out, version)
        shared = [_share_most_rows(new[key], old[key]) for key in self._card.vectors]
        return any(shared) if has_same_length else all(shared)

    def _looks_like(self, task: IngestTask, number: int) -> bool:
        """Tell whether a task's videos show the same as those of an episode of the data set."""
        cameras = [camera.name for camera in self._card.cameras]
        new_videos = [staged_folder(self._out, task.version) / f"{camera}.mp4" for camera in cameras]
        old_videos = [self._out / video_name(camera, number) for camera in cameras]
        new = self._thumbnails_of(task.version, new_videos)
        old = self._thumbnails_of(self._versions[number], old_videos)
        return likeness.look_alike(new, old, self._card)

    def _thumbnails_of(self, version: str, videos: Sequence[Path]) -> list[np.ndarray]:
        if version not in self._thumbnails:
            frames = self._staged[version].length
            self._thumbnails[version] = [
                thumbnail for video in videos for thumbnail in likeness.video_thumbnails(video, frames)
            ]
        return self._thumbnails[version]

    def _gone(self) -> list[int]:
        """List the unmatched episodes that were deleted from the source, and not only damaged or moved."""
        unmatched = self._free.difference(self._ledger.gone)
        if not lists_its_episodes(self._card):
            return sorted(number for number in unmatched if self._names[number] in self._numbers)
        # A task that cannot be read may be any unmatched episode between its neighbours, unless it was
        # never held. Its name may have changed since it was first set aside, so its reason must tell.
        rejected = self._ledger.rejected
        never_held = {refusal.reason for name, refusal in rejected.items() if name not in self._held}
        never_held -= {refusal.reason for name, refusal in rejected.items() if name in self._held}
        refusals = {**rejected, **self._refused}
        before_unreadable = {
            previous
            for task, previous in self._unmatched()
            if task.version not in self._staged or task.name in self._refused
            if refusals[task.name].reason not in never_held
        }
        matched = set(self._numbers.values())
        gone = []
        previous = -1
        for number in range(len(self._names)):
            if number in matched:
                previous = number
            elif number in unmatched and previous not in before_unreadable:
                gone.append(number)
        return gone

    def _episodes(self, gone: Sequence[int]) -> dict[str, str]:
        """Return each episode's version by its name, in the data set's order, with the new ones last."""
        episodes = list(self._ledger.episodes.items())
        new = [(task.name, task.version) for task, _ in self._converted()]
        for task in self._tasks:
            if task.name in self._numbers:
                episodes[self._numbers[task.name]] = (task.name, task.version)
        taken_names = {*self._numbers, *(name for name, _ in new)}
        displaced = {number for number in self._free if self._names[number] in taken_names}
        for number in displaced.union(gone):
            episodes[number] = (
                f"{self._names[number]}: formerly, as number {number}",
                self._versions[number],
            )
        return dict(episodes + new)

    def _rejected(self) -> dict[str, Refusal]:
        """Return the refusals that still stand, with the new ones."""
        settled = {*self._numbers, *(task.name for task, _ in self._converted())}
        if lists_its_episodes(self._card):
            settled |= self._ledger.known_from(self._source) - {task.name for task in self._tasks}
        standing = {name: refusal for name, refusal in self._ledger.rejected.items() if name not in settled}
        return standing | dict(self._refused)


def _share_most_rows(first: np.ndarray, second: np.ndarray) -> bool:
    """Tell whether most of the distinct rows of one array are also in the other."""
    first_rows = {row.tobytes() for row in first}
    second_rows = {row.tobytes() for row in second}
    return len(first_rows & second_rows) > min(len(first_rows), len(second_rows)) / 2
