"""This module renders videos of episodes, by taking their stored actions again."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from embodia.arithmetic import ceil_div
from embodia.embodiment import Observation
from embodia.simulators import Scenes

_MOST_FRAMES = 100
_GREEN = (30, 200, 70)
_BORDER = 0.035  # of a picture's height
_LEAST_CAPTIONED_WIDTH = 256  # a smaller picture is enlarged, or its caption could not be read
_CAPTION_LINES = 3
_LEAST_FONT_SIZE = 15
_FONT_SIZE = 0.06  # of a picture's height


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


def captioned(
    frames: Sequence[np.ndarray], stride: int, texts: Sequence[tuple[int, str]]
) -> list[np.ndarray]:
    """Return an episode's frames, each above the text of its step. A text holds from its step to the next."""
    from matplotlib import get_data_path

    zoom = ceil_div(_LEAST_CAPTIONED_WIDTH, frames[0].shape[1])
    height, width = (zoom * side for side in frames[0].shape[:2])
    size = max(round(_FONT_SIZE * height), _LEAST_FONT_SIZE)
    # Pillow's own font has no accents.
    font = ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
    margin = size // 3
    line_height = size + margin
    lines = [_wrapped(text, font, width - 2 * margin) for _, text in texts]
    strip_height = max(map(len, lines)) * line_height + 2 * margin
    shown = []
    for index, frame in enumerate(frames):
        strip = Image.new("RGB", (width, strip_height + strip_height % 2))
        begun = [its for (step, _), its in zip(texts, lines, strict=True) if step <= index * stride]
        for number, line in enumerate(begun[-1] if begun else ()):
            ImageDraw.Draw(strip).text((margin, margin + number * line_height), line, "white", font)
        shown.append(np.concatenate([frame.repeat(zoom, axis=0).repeat(zoom, axis=1), np.asarray(strip)]))
    return shown


def _wrapped(text: str, font: ImageFont.FreeTypeFont, width: int) -> list[str]:
    lines: list[str] = []
    for word in text.split():
        if lines and font.getlength(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines if len(lines) <= _CAPTION_LINES else [*lines[: _CAPTION_LINES - 1], "..."]


def _side_by_side(observation: Observation) -> np.ndarray:
    """Pad the pictures to one height and to even sizes, without which browsers play no video."""
    pictures = observation.pictures.values()
    height = max(len(picture) + len(picture) % 2 for picture in pictures)
    padded = [np.pad(one, [(0, height - len(one)), (0, one.shape[1] % 2), (0, 0)]) for one in pictures]
    return np.concatenate(padded, axis=1)
