"""This module writes the prompt, byte for byte as the model was trained on it, and tokenizes it."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock

import numpy as np

from embodia.datasets import rotations
from embodia.embodiment import Parts, columns
from embodia.errors import InputError
from embodia.policies.cosmos3.model.reasoner import Prompt
from embodia.policies.cosmos3.transforms.canvas import Size, aspect_name

START_OF_GENERATION = "<|vision_start|>"

_ONE_VIEW = {
    "head": "This video is captured from a first-person perspective looking at the scene.",
    "exterior": (
        "This video is captured from a third-person perspective looking towards the agent from the front."
    ),
    "wrist": "This video is captured from a wrist-mounted camera.",
}
SEVERAL_VIEWS = "This video contains concatenated views from multiple camera perspectives."
_LIBERO_LAYOUT = "The left half shows the third-person view; the right half shows the wrist-mounted camera."
_DROID_LAYOUT = (
    "The top row is from the wrist-mounted camera. The bottom row contains two horizontally concatenated "
    "third-person perspective views of the scene from opposite sides, with the robot visible."
)
_LAYOUTS: dict[tuple[str, ...], str] = {
    ("exterior", "wrist"): _LIBERO_LAYOUT,
    ("wrist", "exterior", "exterior"): _DROID_LAYOUT,
}

# By NVIDIA's rule, a row is still if it stays below all of these. The speeds are per second.
_STILL_JOINT_SPEED = 0.005
_STILL_LINEAR_SPEED = 0.005
_STILL_ANGULAR_SPEED = math.radians(1.5)
_STILL_GRIPPER_CHANGE = 0.01
_SHORTEST_IDLE_RUN = 3  # still rows

_CACHED_PROMPTS = 1 << 14


def framing(views: Sequence[str]) -> str:
    """Return the prompt's sentences on the cameras, given each one's kind of view in the canvas's order."""
    if not views:
        return ""
    if len(views) == 1:
        return _ONE_VIEW[views[0]]
    return f"{SEVERAL_VIEWS} {_LAYOUTS.get(tuple(views), '')}".strip()


@dataclass(frozen=True)
class PromptForm:
    """A prompt form holds the parts of the prompt that are the same for all of a robot's samples."""

    form: str  # "json" or "plain"
    framing: str
    canvas: Size
    fps: float
    chunk: int
    rows: int

    def __call__(self, caption: str, idle: int | None) -> str:
        """Write the prompt for a caption. The JSON form also gives the number of `idle` rows, unless None."""
        if not caption:
            return ""
        description = caption if caption.endswith((".", "!", "?")) else caption + "."
        duration = (self.chunk + 1) / self.fps
        height, width = self.canvas
        if self.form == "plain":
            return (
                f"{description} {self.framing} The video is {int(duration):.1f} seconds long and is of "
                f"{self.fps:.0f} FPS. This video is of {height}x{width} resolution."
            )
        minutes, seconds = divmod(round(duration), 60)
        action = {"time": f"0:00-{minutes}:{seconds:02d}", "description": description}
        if idle is not None:
            action["idle_frame"] = f"{idle} out of {self.rows}."
        return json.dumps(
            {
                "cinematography": {"framing": self.framing},
                "actions": [action],
                "duration": f"{int(duration)}s",
                "fps": float(int(self.fps)),
                "resolution": {"H": height, "W": width},
                "aspect_ratio": aspect_name(self.canvas),
            }
        )


def idle_rows(rows: np.ndarray, parts: Parts, fps: float) -> int:
    """Count the rows that lie in runs of stillness, among unnormalised actions [steps, action_dim]."""
    moving = _moving_rows(rows, parts, fps)
    if not moving:
        return 0
    moving_at = np.flatnonzero(np.any(moving, axis=0))
    still_runs = np.diff([-1, *moving_at, len(rows)]) - 1
    return int(still_runs[still_runs >= _SHORTEST_IDLE_RUN].sum())


def _moving_rows(rows: np.ndarray, parts: Parts, fps: float) -> list[np.ndarray]:
    """Return, for each kind of motion that the parts describe, which rows move: bool [steps]."""
    change = rows - np.concatenate([rows[:1], rows[:-1]])  # the first row counts as unchanged
    moving = []
    translations = []
    for part, where in columns(parts):
        is_difference = part.meaning.endswith(("_delta", "_velocity"))
        motion = (rows if is_difference else change)[:, where]
        if part.rotation:
            turns = rotations.load(rows[:, where], part.rotation)
            if not is_difference:
                previous = np.maximum(np.arange(len(rows)) - 1, 0)
                turns = turns[previous].inv() * turns
            moving.append(turns.magnitude() >= _STILL_ANGULAR_SPEED / fps)
        elif part.meaning.startswith("position"):
            translations.append(motion)
        elif part.meaning != "other":
            threshold = _STILL_GRIPPER_CHANGE if part.meaning == "gripper" else _STILL_JOINT_SPEED / fps
            moving.append((np.abs(motion) >= threshold).any(axis=1))
    if translations:
        distances = np.linalg.norm(np.concatenate(translations, axis=1), axis=1)
        moving.append(distances >= _STILL_LINEAR_SPEED / fps)
    return moving


class Tokenizer:
    """This tokenizer puts a prompt in the model's own chat template, as one user turn.

    `encode` returns the token ids, which end with the start of generation. Threads may share a tokenizer.
    """

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        path = folder / "text_tokenizer"
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(
                path, trust_remote_code=False, local_files_only=True
            )
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is missing or is not a tokenizer. Download the model again.") from error
        if START_OF_GENERATION not in self._tokenizer.get_vocab() or not self._tokenizer.chat_template:
            raise InputError(
                f"{path} lacks {START_OF_GENERATION} or a chat template. Download the model again."
            )
        self._lock = Lock()  # the loader's threads share the tokenizer
        self.encode = lru_cache(maxsize=_CACHED_PROMPTS)(self._encode)

    def count(self, prompt: str) -> int:
        """Count a prompt's tokens without caching them, as it may be refused for its length."""
        return len(self._encode(prompt))

    def _encode(self, prompt: str) -> Prompt:
        with self._lock:
            turn = [{"role": "user", "content": prompt}]
            text = self._tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
            text += self._tokenizer.eos_token + START_OF_GENERATION
            return tuple(self._tokenizer.encode(text, add_special_tokens=False))
