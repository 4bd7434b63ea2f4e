"""This module fits a planner's settings to a model and to data, and refuses what could not train."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from embodia.datasets.dataset import Dataset
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform import progress
from embodia.policies import PolicySpec, Robot, planning
from embodia.policies.base_model import BaseModelRef
from embodia.policies.vlm import folders
from embodia.policies.vlm.chats import Chats
from embodia.policies.vlm.config import VlmConfig
from embodia.policies.vlm.weights import Weights
from embodia.policies.vlm.workload import PICTURE_TOKENS


def describe(settings: VlmConfig, model: str) -> PolicySpec:
    """Return the spec of a model that is used as it is."""
    return _spec(settings, folders.find(model), ())


def define(settings: VlmConfig, model: str | PolicySpec, data: Sequence[Windows]) -> PolicySpec:
    """Return the spec of a planner that starts from a model, or from an earlier planner."""
    for windows in data:  # before any download
        settings.seen_by(windows.dataset.embodiment)
    base = model.base if isinstance(model, PolicySpec) else folders.find(model)
    Weights(base, torch.float32)  # it refuses files that do not hold the model
    chats = Chats(base, settings.picture_size)
    if settings.picture_size and not chats.takes_any_size:
        progress.say(f"{base.location} keeps its own picture size, whatever policy.picture_size says.")
    robots: dict[Embodiment, Robot] = {}
    for dataset in (windows.dataset for windows in data):
        _check_texts(chats, dataset)
        _warn_of_unusable_answers(chats, dataset)
        convention = {PICTURE_TOKENS: _picture_tokens(settings, chats, dataset)}
        robot = Robot(name=dataset.name, embodiment=dataset.embodiment, convention=convention)
        robots.setdefault(dataset.embodiment, robot)
    return _spec(settings, base, tuple(robots.values()))


def _spec(settings: VlmConfig, base: BaseModelRef, robots: tuple[Robot, ...]) -> PolicySpec:
    return PolicySpec(type=settings.type, settings=settings.model_dump(mode="json"), base=base, robots=robots)


def _check_texts(chats: Chats, dataset: Dataset) -> None:
    """Refuse, before training meets it, a goal or a subtask that the model would not read as text."""
    episodes: dict[str, int] = {}  # the first that has each text
    for episode in dataset.kept.tolist():
        for text in (dataset.goal(episode), *(subtask.text for subtask in dataset.subtasks(episode))):
            episodes.setdefault(text, episode)
    for text, episode in episodes.items():
        try:
            chats.refuse_control_tokens(text)
        except InputError as error:
            raise InputError(
                f"Episode {episode} of {dataset.root}: {error} Change it with `embodia edit`."
            ) from None


def _warn_of_unusable_answers(chats: Chats, dataset: Dataset) -> None:
    """Warn of subtasks that would be refused as answers, however well the planner learns them."""
    question = planning.Question((), goal="")

    @cache
    def is_usable(text: str) -> bool:
        answer = planning.as_answer(text)
        is_cut = len(chats.answer(planning.answered(question, answer))) > planning.ANSWER_TOKENS
        return planning.parse(planning.Reply(answer, is_cut=is_cut), question) is not None

    episodes = [
        episode
        for episode in dataset.kept.tolist()
        if not all(is_usable(subtask.text) for subtask in dataset.subtasks(episode))
    ]
    if episodes:
        progress.say(
            f"warning: In {len(episodes):,} of the episodes of {dataset.name}, first in episode "
            f"{episodes[0]}, a subtask can never be a planner's answer. An answer has letters, and at most "
            f"{planning.LONGEST_SUBTASK} printable characters and {planning.ANSWER_TOKENS} tokens. Reword "
            "such subtasks with `embodia edit`."
        )


def _picture_tokens(settings: VlmConfig, chats: Chats, dataset: Dataset) -> int:
    """Count the tokens that a data set's pictures add to a question."""
    cameras = settings.seen_by(dataset.embodiment).cameras
    pictures = [np.zeros((*dataset.picture_size(camera.name), 3), np.uint8) for camera in cameras]
    blind = planning.Question((), goal="")
    seen, unseen = (
        chats.prompt(planning.prompt(question), planning.ANSWER_TOKENS)["input_ids"].shape[1]
        for question in (replace(blind, pictures=pictures), blind)
    )
    return seen - unseen
