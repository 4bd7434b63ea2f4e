"""This module translates between LeRobot's planner client and a planner that Embodia has tuned.

That client writes a long prompt of its own and expects JSON. A tuned planner knows only our prompt and
answers with a bare subtask, so the server takes the question out of the one and puts the answer in the other.
"""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from embodia.datasets.episode import IMAGES
from embodia.embodiment import Camera
from embodia.errors import InputError
from embodia.policies import planning
from embodia.policies.planning import Chat, Question
from embodia.policies.planning_settings import AskingSettings, CameraSets, Questioner

# These match the texts that the client writes around a request for the next subtask.
_REQUEST = re.compile(
    r"Robot: [^\n]*\nCurrent instruction: (?P<current>[^\n]*)\nRequest: (?P<goal>.*?)\nEach earlier observ",
    re.DOTALL,
)
_CHOICES = re.compile(r"^Choose exactly one of these allowed instructions: (\[.*\])$", re.MULTILINE)
_COMMAND = re.compile(r"Command given after observation \d+: (.*)", re.DOTALL)
_NO_SUBTASK_YET = "No planner subtask has been issued yet."
_PRESENT = "Current observation:"
_CAMERA = "Camera: "


@dataclass(frozen=True)
class LeRobotRequest:
    """This is what LeRobot's client asks, and the instruction that its robot is following."""

    question: Question
    current: str | None

    @classmethod
    def of(cls, chat: Chat, tuned_on: CameraSets, settings: AskingSettings) -> Self | None:
        """Read a chat, or return None if it is not that client's request for a subtask."""
        parts = chat[-1]["content"]
        texts = [part.get("text", "") for part in parts]
        request = _REQUEST.match(texts[0])
        if not request or _PRESENT not in texts:
            return None
        pictures = _pictures(parts[texts.index(_PRESENT) :])
        names = {camera.name for cameras in tuned_on for camera in cameras}
        if len(pictures) == len(names) == 1 and not settings.cameras:
            pictures = {names.pop(): next(iter(pictures.values()))}  # nothing can be mixed up
        offered = [Camera.model_construct(name=name) for name in pictures]
        so_far = [command[1] for command in map(_COMMAND.fullmatch, texts) if command]
        question = Questioner.of(offered, tuned_on, settings).question(pictures, request["goal"], so_far)
        current = None if request["current"] == _NO_SUBTASK_YET else request["current"]
        return cls(replace(question, choices=_choices(texts[0]) or question.choices), current)

    def reply(self, subtask: str | None) -> str:
        """Return the JSON for the planner's answer. Without a usable one, the present instruction holds."""
        if subtask is None or (self.current and planning.is_same(subtask, self.current)):
            progress = "in progress"
        else:
            progress = "completed" if self.question.so_far else "none"
        instruction = subtask or self.current or self.question.goal
        return json.dumps({"scene": "", "previous_command": progress, "instruction": instruction})


def _pictures(parts: Sequence[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Return each picture under the camera's name that stands before it."""
    return {
        caption["text"].removeprefix(_CAMERA).removeprefix(IMAGES): np.asarray(part["image"])
        for caption, part in pairwise(parts)
        if "image" in part and caption.get("text", "").startswith(_CAMERA)
    }


def _choices(text: str) -> tuple[str, ...]:
    listed = _CHOICES.search(text)
    try:
        return tuple(map(str, ast.literal_eval(listed[1]))) if listed else ()
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise InputError("The allowed instructions are not a list of texts.") from error
