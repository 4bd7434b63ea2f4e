"""This module renders videos of episodes, by taking their stored actions again."""

from collections.abc import Mapping

import numpy as np

from embodia.arithmetic import ceil_div
from embodia.embodiment import Observation
from embodia.simulators import Scenes

_MOST_FRAMES = 100
_GREEN = (30, 200, 70)
_BORDER = 0.035  # of a picture's height


def render(scenes: Scenes, actions: Mapping[int, np.ndarray]) -> tuple[dict[int, list[np.ndarray]], int]:
    """Replay some of the episodes in `scenes`, given each one's actions, [steps, action_dim], by its index.

    Returns each episode's frames, with the cameras side by side, and the number of steps between two frames.
    """
    longest = max(map(len, actions.values()))
    stride = max(ceil_div(longest, _MOST_FRAMES), 1)
    frames: dict[int, list[np.ndarray]] = {episode: [] for episode in actions}
    for step in range(longest + 1):
        running = [episode for episode in actions if step < len(actions[episode])]
        ending = [episode for episode in actions if step == len(actions[episode])]
        shown = sorted(ending + running) if step % stride == 0 else ending
        if shown:
            for episode, observation in zip(shown, scenes.observe(shown), strict=True):
                frames[episode].append(_side_by_side(observation))
        if running:
            scenes.step(running, np.stack([actions[episode][step] for episode in running]))
    return frames, stride


def mark_success(frames: list[np.ndarray], stride: int, solved_at: int) -> None:
    """Draw a green border on an episode's frames from step `solved_at` on. The last always has it."""
    for frame in frames[min(ceil_div(solved_at, stride), len(frames) - 1) :]:
        border = max(round(_BORDER * len(frame)), 2)
        for edge in (frame[:border], frame[-border:], frame[:, :border], frame[:, -border:]):
            edge[:] = _GREEN


def _side_by_side(observation: Observation) -> np.ndarray:
    """Pad the pictures to one height and to even sizes, without which browsers play no video."""
    pictures = observation.pictures.values()
    height = max(len(picture) + len(picture) % 2 for picture in pictures)
    padded = [np.pad(one, [(0, height - len(one)), (0, one.shape[1] % 2), (0, 0)]) for one in pictures]
    return np.concatenate(padded, axis=1)
