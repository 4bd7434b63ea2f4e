"""How far a prediction lies from what really happened, beside guesses that need no model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from embodia.datasets.video.preview import Preview
from embodia.embodiment import Parts, columns
from embodia.eval.baselines import BASELINES

MODEL = "model"
_FRAMES_SHOWN, _WIDEST_SHOWN = 8, 320

type Errors = dict[str, dict[str, float]]  # mean squares, by what is predicted and by who predicts it


def video_errors(predicted: np.ndarray, real: Iterator[Any]) -> Errors:
    """Over the frames after the first, which is given. The baseline has it as it is, untouched by the VAE."""
    first, sums = np.asarray(next(real), np.float32), np.zeros(2)
    for picture, truth in zip(predicted[1:], real, strict=False):
        sums += [np.square(guess - np.asarray(truth, np.float32)).mean() for guess in (picture, first)]
    return {"video": dict(zip((MODEL, "first_frame"), (sums / (len(predicted) - 1)).tolist(), strict=True))}


def action_errors(guesses: dict[str, np.ndarray], real: np.ndarray, parts: Parts) -> Errors:
    """Of the whole, and of each part, as their units differ."""
    pieces = {f"action.{part.name}": where for part, where in columns(parts) if len(parts) > 1}
    return {
        name: {who: float(np.square(guess - real)[:, where].mean()) for who, guess in guesses.items()}
        for name, where in ({"action": slice(None)} | pieces).items()
    }


def scores(episodes: Iterable[tuple[int, Errors]]) -> list[dict[str, Any]]:
    """Root mean squares over all steps, from each episode's number of steps and its errors."""
    pairs = defaultdict(list)
    for steps, errors in episodes:
        for subject, by_whom in errors.items():
            for baseline in (name for name in BASELINES if name in by_whom):
                pairs[subject, baseline].append((steps, by_whom[MODEL], by_whom[baseline]))
    rows = []
    for (subject, baseline), values in pairs.items():
        weights, model, trivial = np.array(values).T
        rows.append(
            {
                "of": subject,
                "error": float(np.sqrt(np.average(model, weights=weights))),
                "baseline": baseline,
                "baseline_error": float(np.sqrt(np.average(trivial, weights=weights))),
                "episodes": len(values),
                "wins": int((model < trivial).sum()),
            }
        )
    return rows


def add_frames(preview: Preview, name: str, frames: Iterable[Any], count: int) -> None:
    """Of the first `count` canvases, a few that are evenly spaced."""
    steps, images = set(np.linspace(0, count - 1, _FRAMES_SHOWN).round().astype(int).tolist()), {}
    for step, frame in zip(range(count), frames, strict=False):
        if step in steps:
            images[step] = Image.fromarray(np.asarray(frame).transpose(1, 2, 0))
            images[step].thumbnail((_WIDEST_SHOWN, _WIDEST_SHOWN))
    preview.add_strip(name, images)


def add_actions(preview: Preview, actions: dict[str, np.ndarray], parts: Parts) -> None:
    """A plot for each column, with a line for each of `actions`."""
    names = [f"{part.name} {i}" if part.size > 1 else part.name for part in parts for i in range(part.size)]
    for name, values in zip(names, np.stack(list(actions.values()), axis=2).swapaxes(0, 1), strict=True):
        preview.add_plot(name, values, list(actions))
