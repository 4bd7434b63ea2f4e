"""The prompt, byte for byte as the model was trained on it, and its tokens."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock

import numpy as np

from embodia.datasets import rotations
from embodia.datasets.episode import CAPTION_SEPARATOR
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
_LAYOUTS: dict[tuple[str, ...], str] = {
    (
        "exterior",
        "wrist",
    ): "The left half shows the third-person view; the right half shows the wrist-mounted camera.",
    ("wrist", "exterior", "exterior"): (
        "The top row is from the wrist-mounted camera. The bottom row contains two horizontally concatenated "
        "third-person perspective views of the scene from opposite sides, with the robot visible."
    ),
}

# Below these a row is still. All but the gripper's are speeds, per second.
_JOINT, _POSITION, _ROTATION, _GRIPPER = 0.005, 0.005, math.radians(1.5), 0.01
_SHORTEST_IDLE_RUN = 3


def framing(views: Sequence[str]) -> str:
    if len(views) < 2:
        return _ONE_VIEW[views[0]] if views else ""
    return f"{SEVERAL_VIEWS} {_LAYOUTS.get(tuple(views), '')}".strip()


def captions(task: str) -> list[str]:
    """The wordings of a task. An unlabelled DROID episode has separators and nothing between them."""
    return [wording.strip() for wording in task.split(CAPTION_SEPARATOR) if wording.strip(" |\t\n")] or [""]


@dataclass(frozen=True)
class PromptForm:
    form: str
    framing: str
    canvas: Size
    fps: float
    chunk: int
    rows: int

    def __call__(self, caption: str, idle: int | None) -> str:
        if not caption:
            return ""
        description = caption if caption.endswith((".", "!", "?")) else caption + "."
        seconds, (height, width) = (self.chunk + 1) / self.fps, self.canvas
        if self.form == "plain":
            return (
                f"{description} {self.framing} The video is {int(seconds):.1f} seconds long and is of "
                f"{self.fps:.0f} FPS. This video is of {height}x{width} resolution."
            )
        action = {"time": "0:00-{}:{:02d}".format(*divmod(round(seconds), 60)), "description": description}
        if idle is not None:
            action["idle_frame"] = f"{idle} out of {self.rows}."
        return json.dumps(
            {
                "cinematography": {"framing": self.framing},
                "actions": [action],
                "duration": f"{int(seconds)}s",
                "fps": float(int(self.fps)),
                "resolution": {"H": height, "W": width},
                "aspect_ratio": aspect_name(self.canvas),
            }
        )


def idle_rows(rows: np.ndarray, parts: Parts, fps: float) -> int:
    """How many of some unnormalised action rows lie in runs of stillness."""
    change = rows - np.concatenate([rows[:1], rows[:-1]])
    moves, travel = [], []
    for part, where in columns(parts):
        is_motion = part.meaning.endswith(("_delta", "_velocity"))
        motion = (rows if is_motion else change)[:, where]
        if part.rotation:
            turns = rotations.load(rows[:, where], part.rotation)
            turns = turns if is_motion else turns[np.maximum(np.arange(len(rows)) - 1, 0)].inv() * turns
            moves.append(turns.magnitude() >= _ROTATION / fps)
        elif part.meaning.startswith("position"):
            travel.append(motion)
        elif part.meaning != "other":
            moves.append(
                (np.abs(motion) >= (_GRIPPER if part.meaning == "gripper" else _JOINT / fps)).any(axis=1)
            )
    if travel:
        moves.append(np.linalg.norm(np.concatenate(travel, axis=1), axis=1) >= _POSITION / fps)
    if not moves:
        return 0
    runs = np.diff([-1, *np.flatnonzero(np.any(moves, axis=0)), len(rows)]) - 1
    return int(runs[runs >= _SHORTEST_IDLE_RUN].sum())


class Tokenizer:
    """One user turn in the model's own chat template, then the start of generation."""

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
        self._lock = Lock()  # the loader's threads share it
        self.encode = lru_cache(maxsize=1 << 14)(self._encode)

    def _encode(self, prompt: str) -> Prompt:
        with self._lock:
            turn = [{"role": "user", "content": prompt}]
            text = self._tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
            text += self._tokenizer.eos_token + START_OF_GENERATION
            return tuple(self._tokenizer.encode(text, add_special_tokens=False))
