"""This module rolls whole episodes out of a world model, chunk after chunk.

Each prediction mode is a generator for one episode, which yields requests and is sent the predictions.
That lets `roll` batch the requests of several episodes, whatever their lengths.
"""

import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np

from embodia.embodiment import Embodiment, Part, Parts, width
from embodia.policies import ChunkPrediction, ChunkRequest, PredictionMode, WorldModel
from embodia.policies.actions import Recoding

# A generated episode's states are the real episode's, or what its actions commanded, or it has none.
StateSource = Literal["recorded", "commanded", "absent"]

_ABSOLUTE_MEANINGS = ("joint_position", "position", "rotation")


@dataclass(frozen=True)
class SourceEpisode:
    """A real episode is what a rollout starts from. `roll` needs its numbers in the policy's embodiment."""

    task: str
    seed: tuple[int, ...]
    frames: int
    footage: Mapping[str, Callable[[], Iterator[np.ndarray]]]  # by camera; yields uint8 [height, width, 3]
    states: np.ndarray  # [frames, state_dim]; plain video has no columns
    actions: np.ndarray  # [frames, action_dim]; likewise

    def composed_frames(self, model: WorldModel) -> Iterator[np.ndarray]:
        """Yield each frame as the model sees it, with all its cameras in one uint8 [3, height, width]."""
        for pictures in zip(*(self.footage[camera]() for camera in model.cameras), strict=True):
            yield model.compose(pictures)


@dataclass(frozen=True)
class PredictedEpisode:
    """A predicted episode is a rollout's result. What the mode does not predict is the real episode's."""

    pictures: np.ndarray | None  # uint8 [steps, 3, height, width], or None where the real ones stand
    actions: np.ndarray  # [steps, action_dim]
    states: np.ndarray | None  # [steps, state_dim]
    state_frames: np.ndarray  # int [steps]: the last frame whose real state the model could read


def commands_its_state(robot: Embodiment) -> bool:
    """Tell whether an action says where all of the state is to be next, as DROID's joint positions do."""
    state_parts = Recoding(robot.state, rot6d=True).target
    action_parts = Recoding(robot.action, rot6d=True).target
    if len(state_parts) != len(action_parts):
        return False
    return all(_is_target_for(action, state) for action, state in zip(action_parts, state_parts, strict=True))


def _is_target_for(action: Part, state: Part) -> bool:
    """Tell whether a part of the action is the value that a part of the state is to take."""
    is_same_quantity = (state.meaning, state.size, state.open) == (action.meaning, action.size, action.open)
    is_absolute = state.meaning in _ABSOLUTE_MEANINGS or state.open is not None
    units_agree = state.unit == action.unit or state.meaning in ("rotation", "gripper")
    return is_same_quantity and is_absolute and units_agree


def recode(rows: np.ndarray, source: Parts, target: Parts) -> np.ndarray:
    """Convert states to actions, or actions to states, for a robot that commands its state."""
    return Recoding(target, rot6d=True).inverse(Recoding(source, rot6d=True)(rows))


def state_source(mode: PredictionMode, robot: Embodiment, is_dataset: bool) -> StateSource:
    """Decide where generated episodes get their states from, as the model predicts none.

    Recorded states do not go with actions that the model chose.
    """
    if not (is_dataset and robot.state):
        return "absent"
    if mode != "policy":
        return "recorded"
    return "commanded" if commands_its_state(robot) else "absent"


def stops_after_one_chunk(mode: PredictionMode, robot: Embodiment, model: WorldModel) -> bool:
    """Tell whether a rollout must end early, because its second chunk needs a state that nothing gives."""
    return mode == "policy" and model.reads_state and not commands_its_state(robot)


type _Rollout = Generator[ChunkRequest, ChunkPrediction, PredictedEpisode]


def roll(
    predict: Callable[[Sequence[ChunkRequest]], list[ChunkPrediction]],
    mode: PredictionMode,
    robot: Embodiment,
    model: WorldModel,
    episodes: Sequence[SourceEpisode],
) -> list[PredictedEpisode]:
    """Roll out each episode to its end. Every call of `predict` batches all that are not over yet."""
    start_rollout = {
        "forward_dynamics": _predict_video,
        "policy": _predict_video_and_actions,
        "inverse_dynamics": _predict_actions,
    }[mode]
    rollouts = [start_rollout(real, robot, model) for real in episodes]
    requests = {rollout: next(rollout) for rollout in rollouts}
    finished = {}
    while requests:
        predictions = predict(list(requests.values()))
        for rollout, prediction in zip(list(requests), predictions, strict=True):
            try:
                requests[rollout] = rollout.send(prediction)
            except StopIteration as end:
                finished[rollout] = end.value
                del requests[rollout]
    return [finished[rollout] for rollout in rollouts]


def _predict_video(real: SourceEpisode, _: Embodiment, model: WorldModel) -> _Rollout:
    """Predict the video of the recorded actions. Each chunk starts from the picture before it."""
    chunk = model.chunk
    last_frame = real.frames - 1
    video = _allocate_video(real, model, real.frames)
    for start in range(0, last_frame, chunk):
        actions = real.actions[np.minimum(np.arange(start, start + chunk), last_frame)]  # the last repeats
        present = np.array(video[start : start + 1])
        prediction = yield ChunkRequest(real.task, present, real.states[start], actions, (*real.seed, start))
        video[start + 1 : start + 1 + chunk] = prediction.frames[: last_frame - start]
    chunk_starts = np.arange(real.frames) // chunk * chunk
    return PredictedEpisode(video, real.actions, real.states, chunk_starts)


def _predict_video_and_actions(real: SourceEpisode, robot: Embodiment, model: WorldModel) -> _Rollout:
    """Let the model act in its own video. Only the first frame and the first state are real."""
    chunk = model.chunk
    is_commanded = commands_its_state(robot)
    frames = min(real.frames, chunk) if stops_after_one_chunk("policy", robot, model) else real.frames
    video = _allocate_video(real, model, frames)
    action_chunks = []
    states = real.states[:1]
    for start in range(0, frames, chunk):
        present = np.array(video[start : start + 1])
        prediction = yield ChunkRequest(real.task, present, states[-1], None, (*real.seed, start))
        video[start + 1 : start + 1 + chunk] = prediction.frames[: frames - 1 - start]
        action_chunks.append(prediction.actions)
        if is_commanded:
            states = np.concatenate([states, recode(prediction.actions, robot.action, robot.state)])
    actions = np.concatenate(action_chunks)[:frames]
    return PredictedEpisode(video, actions, states[:frames] if is_commanded else None, np.zeros(frames, int))


def _predict_actions(real: SourceEpisode, robot: Embodiment, model: WorldModel) -> _Rollout:
    """Label the real video with actions. The last frame gets none, as nothing shows what followed it."""
    chunk = model.chunk
    steps = real.frames - 1
    frames = real.composed_frames(model)
    window = deque([next(frames)], maxlen=chunk + 1)
    actions = np.empty((steps, width(robot.action)), np.float32)
    chunk_starts = np.empty(steps, int)
    for done in range(0, steps, chunk):
        window.extend(islice(frames, chunk))
        end = min(done + chunk, steps)
        start = max(end - chunk, 0)  # the last chunk reaches back, so that it too sees real motion only
        padding = [window[-1]] * (chunk + 1 - len(window))  # for an episode that is shorter than a chunk
        pictures = np.stack([*window, *padding])
        prediction = yield ChunkRequest(real.task, pictures, real.states[start], None, (*real.seed, start))
        actions[done:end] = prediction.actions[done - start : end - start]
        chunk_starts[done:end] = start
    return PredictedEpisode(None, actions, real.states[:steps], chunk_starts)


def _allocate_video(real: SourceEpisode, model: WorldModel, frames: int) -> np.ndarray:
    """Return room for a video, with the real first frame in it. It is on disk, as it may take gigabytes."""
    first = next(real.composed_frames(model))
    with tempfile.TemporaryFile() as file:
        video = np.memmap(file, np.uint8, "w+", shape=(frames, *first.shape))
    video[0] = first
    return video
