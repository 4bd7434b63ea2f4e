"""This module makes the edits that `embodia edit` and the page of `embodia view` ask for."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pydantic import NonNegativeInt

from embodia.datasets import findings, subtasks
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Edit, Edits, is_unicode
from embodia.datasets.episode import ACTION, STATE, Episode
from embodia.datasets.meta_files import fingerprint
from embodia.datasets.subtasks import Subtasks
from embodia.errors import InputError
from embodia.platform.storage.output import locked, writing
from embodia.schema import Schema

NUMBER_OR_RANGE = re.compile(r"(?P<first>[0-9]{1,18})(?: *- *(?P<last>[0-9]{1,18}))?")
_SLICE = re.compile(r" *(?P<start>-?[0-9]{1,18})? *: *(?P<end>-?[0-9]{1,18})? *")
_SUBTASK = re.compile(r" *(?P<start>[0-9]{1,18}) *:(?P<text>.*\S.*)", re.DOTALL)
_FINDINGS_OF_NUMBERS = ("idle", "motionless", "jump")  # a trim can cut these away


class Change(Schema):
    """A change is what one command or key does to each of some episodes. None leaves a field as it is."""

    dropped: bool | None = None
    task: str | None = None
    success: bool | None = None
    held_out: bool | None = None
    trim: str | None = None  # START:END, as in a Python slice of the recorded frames
    trim_idle: bool = False  # cuts the idle frames off both ends
    clear_subtasks: bool = False
    # These start at the recorded frames that are their keys. An empty text removes the one that starts there.
    subtasks: dict[NonNegativeInt, str] | None = None
    reset: bool = False  # takes back every edit


@dataclass
class Outcome:
    """An outcome tells what a change did."""

    edits: Edits  # all of the data set's edits, after the change
    before: dict[int, Edit]  # the earlier edit of each episode that changed
    notes: list[str] = field(default_factory=list)  # sentences for the user


class Editor:
    """An editor changes the edits of one data set. `recorded` is that data set, opened without its edits."""

    def __init__(self, recorded: Dataset) -> None:
        self.recorded = recorded
        self._fingerprint = recorded.fingerprint

    def change(self, episodes: Iterable[int], change: Change) -> Outcome:
        """Make one change to each of `episodes`. If it does not suit one of them, none is changed."""
        if change.task is not None and not (change.task.strip() and is_unicode(change.task)):
            raise InputError("The task is empty, or is not valid text. Give an instruction.")
        if not all(map(is_unicode, (change.subtasks or {}).values())):
            raise InputError("A subtask is not valid text. Give an instruction.")
        notes: list[str] = []
        with self._holding() as edits:
            wanted = {
                episode: self._changed(episode, edits.of(episode), change, notes) for episode in episodes
            }
            outcome = self._store(edits, wanted)
        outcome.notes = notes
        return outcome

    def add_proposals(self, proposed: Mapping[int, Subtasks]) -> Outcome:
        """Store a model's subtasks for each episode, unless it has got others meanwhile."""
        with self._holding() as edits:
            wanted = {
                episode: edits.of(episode).model_copy(update={"subtasks": own})
                for episode, own in proposed.items()
                if own and not self.subtasks(episode, edits.of(episode))
            }
            return self._store(edits, wanted)

    def subtasks(self, episode: int, edit: Edit) -> Subtasks:
        """Return all of an episode's subtasks under an edit, also those that its trim cuts off."""
        return self.recorded.subtasks(episode) if edit.subtasks is None else edit.subtasks

    def undo(self, outcome: Outcome) -> Outcome:
        """Take back a change, in those episodes that nothing else has changed since."""
        with self._holding() as edits:
            wanted = {
                episode: before
                for episode, before in outcome.before.items()
                if edits.of(episode) == outcome.edits.of(episode)
            }
            return self._store(edits, wanted)

    def stored_edits(self) -> Edits:
        """Return the data set's present edits. A trim that no longer fits is let through, to be mended."""
        edits = Edits.read(self.recorded.root)
        edits.check(self.recorded.lengths, self.recorded.root, trims_of=())
        return edits

    def episode(self, number: int, frames: range | None = None) -> Episode:
        """Return the numbers of a recorded episode, or of some of its frames."""
        rows = self.recorded.read_episode(number)
        part = slice(frames.start, frames.stop) if frames else slice(None)
        columns = {key: rows[key][part] for key in (ACTION, STATE) if rows[key].shape[1]}
        return Episode(self.label(number, "tasks")[0], columns, {}, embodiment=self.recorded.embodiment)

    def label(self, episode: int, column: str) -> Any:
        """Return an episode's recorded value in a column of meta/episodes."""
        table = self.recorded.episodes
        value = table[column][episode].as_py() if column in table.column_names else None
        return (value or [""]) if column == "tasks" else value

    @contextmanager
    def _holding(self) -> Iterator[Edits]:
        """Keep other commands from writing to the data set, and yield its present edits."""
        root = self.recorded.root
        with locked(root), writing(root):
            if fingerprint(root, self.recorded.described) != self._fingerprint:
                raise InputError(f"{root} has just changed. Look at it again, and repeat the edit.")
            yield self.stored_edits()

    def _store(self, edits: Edits, wanted: Mapping[int, Edit]) -> Outcome:
        before = {episode: edits.of(episode) for episode, edit in wanted.items() if edit != edits.of(episode)}
        if before:
            edits = edits.changed({episode: wanted[episode].model_dump() for episode in before})
            edits.check(self.recorded.lengths, self.recorded.root, trims_of=before)
            edits.write(self.recorded.root)
        return Outcome(edits, before)

    def _changed(self, episode: int, edit: Edit, change: Change, notes: list[str]) -> Edit:
        """Return an episode's edit after a change. A value that equals the recorded one is no edit."""
        if change.reset:
            return Edit()
        values = change.model_dump(include={"dropped", "held_out"}, exclude_none=True)
        if change.task is not None:
            task = change.task.strip()
            values["task"] = None if [task] == self.label(episode, "tasks") else task
        if change.success is not None:
            values["success"] = None if change.success == self.label(episode, "success") else change.success
        if change.clear_subtasks or change.subtasks:
            earlier = () if change.clear_subtasks else self.subtasks(episode, edit)
            own = self._with_subtasks(episode, earlier, change.subtasks or {})
            values["subtasks"] = None if own == self.recorded.subtasks(episode) else own
        if change.trim is not None:
            values |= self._trim(episode, self._sliced(episode, change.trim))
        if change.trim_idle:
            so_far = edit.frames(self.recorded.lengths[episode])
            active = findings.active_frames(self.episode(episode), self.recorded.embodiment.fps)
            frames = range(max(active.start, so_far.start), min(active.stop, so_far.stop))
            if frames:
                values |= self._trim(episode, frames)
            else:
                notes.append(f"Episode {episode} is not trimmed, as the robot never moves in it. Drop it.")
        return edit.model_copy(update=values)

    def _with_subtasks(self, episode: int, earlier: Subtasks, texts: Mapping[int, str]) -> Subtasks:
        """Return an episode's `earlier` subtasks with those that a person has set or removed."""
        length = self.recorded.lengths[episode]
        if max(texts, default=0) >= length:
            raise InputError(
                f"Episode {episode} has {length} frames, so no subtask can start at frame {max(texts)}. "
                "Count its recorded frames from 0."
            )
        untouched = [subtask for subtask in earlier if subtask.start not in texts]
        return subtasks.in_order([*untouched, *subtasks.from_starts(texts.items(), "person")])

    def _sliced(self, episode: int, text: str) -> range:
        """Return the frames of an episode that START:END keeps."""
        match = _SLICE.fullmatch(text)
        if not match:
            raise InputError(f"The trim '{text}' is not START:END. Give frames, as in 30:200, 30: or :-15.")
        start, end = (None if bound is None else int(bound) for bound in match.groups())
        length = int(self.recorded.lengths[episode])
        frames = range(length)[start:end]
        if not frames:
            raise InputError(
                f"The trim {text} leaves nothing of episode {episode}, which has {length} frames. "
                "Keep more, or drop the episode."
            )
        return frames

    def _trim(self, episode: int, frames: range) -> dict[str, Any]:
        """Return the fields of an edit that keeps `frames`."""
        if len(frames) == self.recorded.lengths[episode]:
            return {"trim": None, "cut_findings": ()}
        cut = [name for name in self.label(episode, "findings") or () if name in _FINDINGS_OF_NUMBERS]
        if cut:
            remaining = findings.locate(self.episode(episode, frames), self.recorded.embodiment.fps)
            cut = [name for name in cut if name not in findings.details(remaining)]
        return {"trim": (frames.start, frames.stop), "cut_findings": tuple(cut)}


def parse_subtasks(words: Iterable[str]) -> dict[int, str]:
    """Return each subtask's text by its first frame, given words such as "40:Open the drawer"."""
    texts: dict[int, str] = {}
    for word in words:
        match = _SUBTASK.fullmatch(word)
        if not match:
            raise InputError(f"The subtask '{word}' is not FRAME:TEXT. An example: 40:Open the drawer")
        if int(match["start"]) in texts:
            raise InputError(f"Two subtasks start at frame {match['start']}. Give each its own.")
        texts[int(match["start"])] = match["text"]
    return texts


def parse_episodes(text: str, count: int) -> list[int]:
    """Return the episodes that a text such as 2,5-7 names, in a data set of `count` episodes."""
    episodes: set[int] = set()
    for piece in text.split(","):
        match = NUMBER_OR_RANGE.fullmatch(piece.strip())
        if not match or int(match["first"]) > int(match["last"] or match["first"]):
            raise InputError(f"'{piece}' is not an episode or a range of them. Name them as in 2,5-7.")
        last = int(match["last"] or match["first"])
        if last >= count:
            raise InputError(f"There is no episode {last}. The data set has episodes 0 to {count - 1}.")
        episodes.update(range(int(match["first"]), last + 1))
    return sorted(episodes)
