"""Whole episodes from a world model, chunk after chunk."""

import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from embodia.embodiment import Embodiment, Parts, width
from embodia.policies.actions import Recoding
from embodia.policies.cosmos3.settings import Mode
from embodia.policies.cosmos3.transforms.transform import Transform
from embodia.policies.cosmos3.world_model import Answer, Question

State = Literal["recorded", "commanded", "absent"]

_PLACES = ("joint_position", "position", "rotation")


@dataclass(frozen=True)
class Real:
    """What is known of an episode, as the policy's embodiment has it."""

    task: str
    seed: tuple[int, ...]
    frames: int
    footage: Mapping[str, Callable[[], Iterator[np.ndarray]]]  # by camera
    states: np.ndarray  # without columns, for plain video
    actions: np.ndarray  # likewise

    def seen(self, transform: Transform) -> Iterator[Tensor]:
        """Each frame as the model sees it: uint8 [3, *content]."""
        height, wide = transform.canvas.content
        for views in zip(*(self.footage[camera]() for camera in transform.convention.cameras), strict=True):
            yield transform.draw([torch.tensor(view)[None] for view in views])[0, :, :height, :wide]


@dataclass(frozen=True)
class Imagined:
    pictures: np.ndarray | None  # uint8 [frames, 3, *content], unless the real ones stand
    actions: np.ndarray
    states: np.ndarray | None
    told: np.ndarray  # for each step, the last frame whose real state the model could read


def commands_its_state(robot: Embodiment) -> bool:
    """Whether an action says where all of the state is to be next, as DROID's joint positions do."""
    state, action = (Recoding(parts, rot6d=True).target for parts in (robot.state, robot.action))
    return len(state) == len(action) and all(
        (a.meaning, a.size, a.open) == (b.meaning, b.size, b.open)
        and (a.meaning in _PLACES or a.open is not None)
        and (a.unit == b.unit or a.meaning in ("rotation", "gripper"))
        for a, b in zip(state, action, strict=True)
    )


def recode(rows: np.ndarray, source: Parts, target: Parts) -> np.ndarray:
    """Between the states and the actions of a robot that commands its state."""
    return Recoding(target, rot6d=True).inverse(Recoding(source, rot6d=True)(rows))


def state_column(mode: Mode, robot: Embodiment, recorded: bool) -> State:
    """The model predicts no state. A recorded one does not go with actions that the model chose."""
    if not (recorded and robot.state):
        return "absent"
    if mode != "policy":
        return "recorded"
    return "commanded" if commands_its_state(robot) else "absent"


def stops_after_one_chunk(mode: Mode, robot: Embodiment, transform: Transform) -> bool:
    return mode == "policy" and transform.convention.reads_state and not commands_its_state(robot)


Steps = Generator[Question, Answer, Imagined]


def roll(
    predict: Callable[[Sequence[Question]], list[Answer]],
    mode: Mode,
    robot: Embodiment,
    transform: Transform,
    episodes: Sequence[Real],
) -> list[Imagined]:
    """The episodes that are not over yet share each pass of the model."""
    steps = {"forward_dynamics": _follow, "policy": _act, "inverse_dynamics": _label}[mode]
    running = [steps(real, robot, transform) for real in episodes]
    asked, finished = {one: next(one) for one in running}, {}
    while asked:
        for one, answer in zip(list(asked), predict(list(asked.values())), strict=True):
            try:
                asked[one] = one.send(answer)
            except StopIteration as end:
                finished[one] = end.value
                del asked[one]
    return [finished[one] for one in running]


def _follow(real: Real, _: Embodiment, transform: Transform) -> Steps:
    """Each chunk starts from the last picture of the one before."""
    video, chunk = _film(real, transform, real.frames), transform.chunk
    for start in range(0, real.frames - 1, chunk):
        actions = real.actions[np.minimum(np.arange(start, start + chunk), real.frames - 1)]
        now = torch.tensor(video[start : start + 1])
        answer = yield Question(real.task, now, real.states[start], actions, (*real.seed, start))
        video[start + 1 : start + 1 + chunk] = answer.pictures[: real.frames - 1 - start].numpy()
    return Imagined(video, real.actions, real.states, np.arange(real.frames) // chunk * chunk)


def _act(real: Real, robot: Embodiment, transform: Transform) -> Steps:
    """Only the first frame is real."""
    chunk, commanded = transform.chunk, commands_its_state(robot)
    frames = min(real.frames, chunk) if stops_after_one_chunk("policy", robot, transform) else real.frames
    video, actions, states = _film(real, transform, frames), [], real.states[:1]
    for start in range(0, frames, chunk):
        now = torch.tensor(video[start : start + 1])
        answer = yield Question(real.task, now, states[-1], None, (*real.seed, start))
        video[start + 1 : start + 1 + chunk] = answer.pictures[: frames - 1 - start].numpy()
        actions.append(answer.actions)
        if commanded:
            states = np.concatenate([states, recode(answer.actions, robot.action, robot.state)])
    return Imagined(
        video, np.concatenate(actions)[:frames], states[:frames] if commanded else None, np.zeros(frames, int)
    )


def _label(real: Real, robot: Embodiment, transform: Transform) -> Steps:
    """The last frame gets no action, as nothing shows what followed it."""
    chunk, steps, frames = transform.chunk, real.frames - 1, real.seen(transform)
    window = deque([next(frames)], maxlen=chunk + 1)
    actions, told = np.empty((steps, width(robot.action)), np.float32), np.empty(steps, int)
    for done in range(0, steps, chunk):
        window.extend(islice(frames, chunk))
        end = min(done + chunk, steps)
        start = max(end - chunk, 0)  # the last chunk reaches back, so that it too sees real motion only
        pictures = torch.stack([*window, *[window[-1]] * (chunk + 1 - len(window))])
        answer = yield Question(real.task, pictures, real.states[start], None, (*real.seed, start))
        actions[done:end], told[done:end] = answer.actions[done - start : end - start], start
    return Imagined(None, actions, real.states[:steps], told)


def _film(real: Real, transform: Transform, frames: int) -> np.ndarray:
    """Room for a video, with the real first frame. It is on disk, as a long one has gigabytes."""
    with tempfile.TemporaryFile() as file:
        video = np.memmap(file, np.uint8, "w+", shape=(frames, 3, *transform.canvas.content))
    video[0] = next(real.seen(transform)).numpy()
    return video
