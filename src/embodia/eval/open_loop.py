"""This module predicts a recorded episode's actions from its recorded observations, and measures the error.

The policy is asked at frame 0, and again whenever the actions of its last answer are used up, as on a robot.
Unlike there, it then sees what the demonstration saw, so its errors never add up.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from embodia.datasets import rotations
from embodia.datasets.episode_view import EpisodeView
from embodia.embodiment import Embodiment, Observation, Part, Parts, Situation, columns
from embodia.policies.conversion import Conversion, VectorConversion
from embodia.policies.profile import Columns, Profile


@dataclass(frozen=True)
class Prediction:
    """A prediction holds a policy's actions for one whole episode."""

    actions: np.ndarray  # float32 [frames, action_dim], in the data set's units
    horizon: int  # the actions in one answer


def predict(
    act: Callable[[Situation], np.ndarray],
    robot: Embodiment,
    past: int,
    episode: EpisodeView,
    seed: int,
    profile: Profile | None = None,
) -> Prediction:
    """Ask a policy through an episode. It drives `robot`, and is told of `past` earlier frames.

    `profile` is that of the policy's training data.
    """
    recorded = episode.dataset.embodiment
    conversion = Conversion(robot, recorded, profile)
    states = episode.states

    def observe(frame: int) -> Observation:
        pictures = {
            camera.name: episode.pictures(camera.name, frame, frame + 1)[0] for camera in robot.cameras
        }
        return conversion.observation(Observation(pictures, states[frame]))

    answers = []
    frame = 0
    while frame < len(episode):
        history = [observe(max(frame - ago, 0)) for ago in range(past, -1, -1)]
        answers.append(act(Situation(episode.dataset.task_at(episode.index, frame), history, seed, frame)))
        frame += len(answers[-1])
    actions = np.concatenate(answers)[: len(episode)]
    # Rotations are spelled as the episode spells them, or the same one would count as an error.
    usual = Columns.spanning(episode.actions)
    as_recorded = VectorConversion(robot.action, recorded.action, usual_target=usual)
    return Prediction(as_recorded(actions), len(answers[0]))


def standing_still(recorded: np.ndarray, parts: Parts, horizon: int) -> np.ndarray:
    """Return the actions of a robot that stands still through each answer of `horizon` actions.

    A step or a velocity is then zero, and any other command stays what it was before the answer.
    """
    answer_starts = np.arange(len(recorded)) // horizon * horizon
    still = recorded[np.maximum(answer_starts - 1, 0)]
    for part, where in columns(parts):
        if part.meaning.endswith(("_delta", "_velocity")):
            no_turn = rotations.load(np.zeros((1, 3)), "axis_angle")
            still[:, where] = rotations.store(no_turn, part.rotation) if part.rotation else 0
    return still


def column_errors(predicted: np.ndarray, recorded: np.ndarray, parts: Parts) -> np.ndarray:
    """Return the mean absolute error of each column over an episode, float64 [action_dim]."""
    differences = predicted.astype(np.float64) - recorded
    for part, where in columns(parts):
        if part.rotation:
            differences[:, where] = _rotation_differences(part, predicted[:, where], recorded[:, where])
    return np.abs(differences).mean(axis=0)


def _rotation_differences(part: Part, predicted: np.ndarray, recorded: np.ndarray) -> np.ndarray:
    """Subtract rotations so that two spellings of the same one do not differ."""
    if part.rotation == "euler_xyz":
        turn = 360 if part.unit.startswith("deg") else 2 * np.pi
        return (predicted - recorded + turn / 2) % turn - turn / 2
    if part.rotation in ("quat_xyzw", "quat_wxyz"):
        is_opposite = (predicted * recorded).sum(axis=1, keepdims=True) < 0
        return np.where(is_opposite, -predicted, predicted) - recorded
    return predicted - recorded
