"""This module turns frames of labelled episodes into a planner's questions and their right answers."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from embodia.datasets.edits import episode_column
from embodia.datasets.episode import CAPTION_SEPARATOR
from embodia.datasets.windows import Span, Window, Windows
from embodia.policies import planning
from embodia.policies.planning import DONE, Question
from embodia.training.planning_objective import PlanningSettings

_MOST_DONE = 0.25  # of the last subtask's frames


@dataclass(frozen=True)
class Moment:
    """A moment is a frame, what a planner is told there besides the pictures, and what it should answer."""

    window: Window
    question: Question
    answer: str

    @property
    def is_change(self) -> bool:
        """Whether repeating the last of the subtasks so far would be wrong."""
        so_far = self.question.so_far
        return not so_far or not planning.is_same(so_far[-1], self.answer)


def labelled(windows: Windows) -> Windows:
    """Return the windows of the episodes that have subtasks."""
    episodes = windows.episodes.tolist()
    return windows.without([episode for episode in episodes if not windows.dataset.subtasks(episode)])


class Moments:
    """This class makes the moments of one data set. They depend on the window and the generator alone."""

    def __init__(self, windows: Windows, settings: PlanningSettings) -> None:
        self._dataset = windows.dataset
        self._settings = settings
        self._successes = episode_column(self._dataset.episodes, "success")
        self._longest_lag = max(round(settings.lag_seconds * self._dataset.embodiment.fps), 1)  # in frames

    def to_score(self, window: Window) -> Moment:
        """Return the moment at a window as a planner that has made no mistake would meet it."""
        rng = np.random.default_rng([window.episode, window.frame])
        return self._at(window, window.frame, rng)

    def to_train_on(self, window: Window, rng: np.random.Generator) -> Moment:
        """Return a moment of a window's episode. It may lie near a change, or have a faulty history."""
        settings = self._settings
        starts, texts = self._answers(window.episode)
        frame = window.frame
        if len(starts) > 1 and rng.random() < settings.near_changes:
            frame = self._near_change(starts, self._dataset.lengths[window.episode], rng)
        moment = self._at(window, frame, rng)
        so_far = list(moment.question.so_far)
        present = bisect_right(starts, moment.window.frame) - 1
        if rng.random() < settings.wrong_history and texts[present + 1 :] not in ([], [DONE]):
            so_far = texts[: present + 2]
        if so_far and rng.random() < settings.cut_history:
            so_far = so_far[rng.integers(1, len(so_far) + 1) :]
        return Moment(moment.window, Question((), moment.question.goal, tuple(so_far)), moment.answer)

    def _near_change(self, starts: list[int], length: int, rng: np.random.Generator) -> int:
        """Draw a frame that lies within the longest lag of a change, in one of the subtasks beside it."""
        change = rng.integers(1, len(starts))
        before, at, after = [*starts, length][change - 1 : change + 2]
        if rng.random() < 0.5:
            return int(rng.integers(max(before, at - self._longest_lag), at))
        return int(rng.integers(at, min(after, at + self._longest_lag)))

    def _at(self, window: Window, frame: int, rng: np.random.Generator) -> Moment:
        episode = window.episode
        starts, texts = self._answers(episode)
        if frame < starts[0]:  # no label tells the answer there
            frame = int(rng.integers(starts[0], self._dataset.lengths[episode]))
        present = bisect_right(starts, frame) - 1
        # The planner was last asked a while ago, when the present subtask may not have begun.
        last_asked = frame - rng.integers(1, self._longest_lag + 1)
        so_far = texts[: present + (starts[present] <= last_asked)]
        wordings = self._dataset.goal(episode).split(CAPTION_SEPARATOR)
        goal = wordings[rng.integers(len(wordings))]
        question = Question((), goal, tuple(text for text in so_far if not planning.is_same(text, DONE)))
        moved = Window(Span(self._dataset, episode, frame, frame), frame, window.shape)
        return Moment(moved, question, texts[present])

    def _answers(self, episode: int) -> tuple[list[int], list[str]]:
        """Return the frames at which an episode's right answer changes, and the answer from each on."""
        subtasks = self._dataset.subtasks(episode)
        starts = [subtask.start for subtask in subtasks]
        texts = [planning.as_answer(subtask.text) for subtask in subtasks]
        length = int(self._dataset.lengths[episode])
        last_frames = length - starts[-1]
        if self._settings.done_seconds and self._successes[episode] is not False and last_frames > 1:
            frames = min(self._settings.done_seconds * self._dataset.embodiment.fps, _MOST_DONE * last_frames)
            starts.append(length - max(int(frames), 1))
            texts.append(DONE)
        return starts, texts
