"""Whole episodes from a world model, chunk after chunk."""

import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np

from embodia.embodiment import Embodiment, Parts, width
from embodia.policies import ChunkPrediction, ChunkRequest, PredictionMode, WorldModel
from embodia.policies.actions import Recoding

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

    def seen(self, model: WorldModel) -> Iterator[np.ndarray]:
        """Each frame as the model sees it: uint8 [3, *content]."""
        for pictures in zip(*(self.footage[camera]() for camera in model.cameras), strict=True):
            yield model.compose(pictures)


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


def state_column(mode: PredictionMode, robot: Embodiment, recorded: bool) -> State:
    """The model predicts no state. A recorded one does not go with actions that the model chose."""
    if not (recorded and robot.state):
        return "absent"
    if mode != "policy":
        return "recorded"
    return "commanded" if commands_its_state(robot) else "absent"


def stops_after_one_chunk(mode: PredictionMode, robot: Embodiment, model: WorldModel) -> bool:
    return mode == "policy" and model.reads_state and not commands_its_state(robot)


Steps = Generator[ChunkRequest, ChunkPrediction, Imagined]


def roll(
    predict: Callable[[Sequence[ChunkRequest]], list[ChunkPrediction]],
    mode: PredictionMode,
    robot: Embodiment,
    model: WorldModel,
    episodes: Sequence[Real],
) -> list[Imagined]:
    """The episodes that are not over yet share each pass of the model."""
    steps = {"forward_dynamics": _follow, "policy": _act, "inverse_dynamics": _label}[mode]
    running = [steps(real, robot, model) for real in episodes]
    asked, finished = {one: next(one) for one in running}, {}
    while asked:
        for one, answer in zip(list(asked), predict(list(asked.values())), strict=True):
            try:
                asked[one] = one.send(answer)
            except StopIteration as end:
                finished[one] = end.value
                del asked[one]
    return [finished[one] for one in running]


def _follow(real: Real, _: Embodiment, model: WorldModel) -> Steps:
    """Each chunk starts from the last picture of the one before."""
    video, chunk = _film(real, model, real.frames), model.chunk
    for start in range(0, real.frames - 1, chunk):
        actions = real.actions[np.minimum(np.arange(start, start + chunk), real.frames - 1)]
        now = np.array(video[start : start + 1])
        answer = yield ChunkRequest(real.task, now, real.states[start], actions, (*real.seed, start))
        video[start + 1 : start + 1 + chunk] = answer.frames[: real.frames - 1 - start]
    return Imagined(video, real.actions, real.states, np.arange(real.frames) // chunk * chunk)


def _act(real: Real, robot: Embodiment, model: WorldModel) -> Steps:
    """Only the first frame is real."""
    chunk, commanded = model.chunk, commands_its_state(robot)
    frames = min(real.frames, chunk) if stops_after_one_chunk("policy", robot, model) else real.frames
    video, actions, states = _film(real, model, frames), [], real.states[:1]
    for start in range(0, frames, chunk):
        now = np.array(video[start : start + 1])
        answer = yield ChunkRequest(real.task, now, states[-1], None, (*real.seed, start))
        video[start + 1 : start + 1 + chunk] = answer.frames[: frames - 1 - start]
        actions.append(answer.actions)
        if commanded:
            states = np.concatenate([states, recode(answer.actions, robot.action, robot.state)])
    return Imagined(
        video, np.concatenate(actions)[:frames], states[:frames] if commanded else None, np.zeros(frames, int)
    )


def _label(real: Real, robot: Embodiment, model: WorldModel) -> Steps:
    """The last frame gets no action, as nothing shows what followed it."""
    chunk, steps, frames = model.chunk, real.frames - 1, real.seen(model)
    window = deque([next(frames)], maxlen=chunk + 1)
    actions, told = np.empty((steps, width(robot.action)), np.float32), np.empty(steps, int)
    for done in range(0, steps, chunk):
        window.extend(islice(frames, chunk))
        end = min(done + chunk, steps)
        start = max(end - chunk, 0)  # the last chunk reaches back, so that it too sees real motion only
        pictures = np.stack([*window, *[window[-1]] * (chunk + 1 - len(window))])
        answer = yield ChunkRequest(real.task, pictures, real.states[start], None, (*real.seed, start))
        actions[done:end], told[done:end] = answer.actions[done - start : end - start], start
    return Imagined(None, actions, real.states[:steps], told)


def _film(real: Real, model: WorldModel, frames: int) -> np.ndarray:
    """Room for a video, with the real first frame. It is on disk, as a long one has gigabytes."""
    first = next(real.seen(model))
    with tempfile.TemporaryFile() as file:
        video = np.memmap(file, np.uint8, "w+", shape=(frames, *first.shape))
    video[0] = first
    return video
