"""This module defines what a planner is asked, and how its answer is read.

A planner is a vision-language model that looks at the scene and names the subtask that the policy should
carry out now. Training, local models and remote servers all share the prompt and the answer form here.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image

DONE = "done"  # the answer once the goal is reached
ANSWER_TOKENS = 48  # enough for any subtask, and few enough to cut a rambling model short
LONGEST_SUBTASK = 200  # characters

_REMEMBERED_SUBTASKS = 16  # a planner that wavers would otherwise lengthen its prompt without end
_THOUGHTS = re.compile(r".*</think>", re.DOTALL)  # a chat template may hold the opening tag itself
_DECORATION = " \t\"'`*"

# A chat is a list of messages in transformers' form. Each has a "role" and a list as its "content", whose
# parts are {"type": "text", "text": str} or {"type": "image", "image": PIL.Image.Image}.
Chat = list[dict[str, Any]]


@dataclass(frozen=True)
class Question:
    """A question is what a planner is told about one moment of an episode."""

    pictures: Sequence[np.ndarray]  # RGB uint8 [height, width, 3], in the order of the cameras
    goal: str  # the whole task
    # The subtasks that were given before this moment, oldest first. The last may or may not be finished.
    so_far: Sequence[str] = ()
    choices: Sequence[str] = ()  # if there are any, the answer must be one of them or `DONE`
    lists_choices: bool = True  # whether the prompt names them


@dataclass(frozen=True)
class Reply:
    """A reply is what a model wrote in answer to a chat."""

    text: str
    prompt_tokens: int = 0
    new_tokens: int = 0
    is_cut: bool = False  # it ran out of tokens before it ended


class Planner(Protocol):
    """A planner is a vision-language model that replies to chats, in this process or on a server."""

    def reply(self, chats: Sequence[Chat], max_tokens: int) -> list[Reply]:
        """Continue each chat as the assistant, by greedy decoding of at most `max_tokens` tokens."""


def prompt(question: Question) -> Chat:
    """Return the chat that asks a question. The right reply is the subtask's bare text, or `DONE`."""
    so_far = without_repeats(question.so_far)[-_REMEMBERED_SUBTASKS:]
    lines = [f"A robot's goal: {question.goal}", f"Its subtasks so far: {'; '.join(so_far) or 'none'}"]
    if question.choices and question.lists_choices:
        lines.append(f"Its possible subtasks: {'; '.join(question.choices)}")
    lines.append(f"Answer only with the subtask to do now, or with {DONE}.")
    pictures = [{"type": "image", "image": Image.fromarray(picture)} for picture in question.pictures]
    return [{"role": "user", "content": [*pictures, {"type": "text", "text": "\n".join(lines)}]}]


def as_answer(subtask: str) -> str:
    """Return a label as a planner learns to write it, which is on one line."""
    return " ".join(subtask.split())


def answered(question: Question, subtask: str) -> Chat:
    """Return the chat in which a question gets `subtask` as its answer, for a planner to train on."""
    return [*prompt(question), {"role": "assistant", "content": [{"type": "text", "text": subtask}]}]


def parse(reply: Reply, question: Question) -> str | None:
    """Return the subtask that a reply names, or `DONE`, or None if the reply is no usable answer.

    A subtask that the question lists comes back in the question's spelling, which the policy knows.
    """
    text = _THOUGHTS.sub("", reply.text).strip()
    # Several lines are an explanation or a whole plan, and any one of them could be the wrong subtask.
    is_one_line = len(text) <= LONGEST_SUBTASK and text.isprintable()
    if reply.is_cut or not is_one_line or not any(character.isalpha() for character in text):
        return None
    for known in (DONE, *(question.choices or question.so_far)):
        if is_same(text, known):
            return known
    return None if question.choices else _unquoted(text)


def ask(planner: Planner, questions: Sequence[Question]) -> list[str | None]:
    """Put questions to a planner, and return what `parse` makes of each reply."""
    replies = planner.reply([prompt(question) for question in questions], ANSWER_TOKENS)
    return [parse(reply, question) for reply, question in zip(replies, questions, strict=True)]


def is_same(first: str, second: str) -> bool:
    """Return whether two subtasks differ at most in case, spacing, quotes and a final full stop."""
    return _words(first) == _words(second)


def without_repeats(subtasks: Iterable[str]) -> list[str]:
    """Return the subtasks without those that only repeat the one before."""
    kept: list[str] = []
    for subtask in subtasks:
        if not kept or not is_same(subtask, kept[-1]):
            kept.append(subtask)
    return kept


def _words(text: str) -> list[str]:
    return text.casefold().strip(_DECORATION + ".").split()


def _unquoted(text: str) -> str:
    """Remove quotes or emphasis around the whole text, and keep those around a word at its end."""
    while len(text) > 1 and text[0] == text[-1] and text[0] in _DECORATION:
        text = text[1:-1]
    return text
