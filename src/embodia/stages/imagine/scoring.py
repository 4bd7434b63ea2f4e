"""This module measures how far predictions lie from what happened, beside baselines that need no model.

It also draws both into the previews that the report shows.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from embodia.datasets.video.preview import Preview
from embodia.embodiment import Parts, columns
from embodia.eval.baselines import BASELINES

MODEL = "model"  # the predictor that is no baseline

type Errors = dict[str, dict[str, float]]  # mean squared errors, by what is predicted and then by predictor


def video_errors(predicted: np.ndarray, real: Iterator[Any]) -> Errors:
    """Return the errors of a video, uint8 [frames, 3, height, width], over the frames after the given first.

    The baseline repeats the real first frame as it is, untouched by the VAE.
    """
    first_frame = np.asarray(next(real), np.float32)
    sums = np.zeros(2)
    for picture, real_picture in zip(predicted[1:], real, strict=False):
        truth = np.asarray(real_picture, np.float32)
        sums += [np.square(picture - truth).mean(), np.square(first_frame - truth).mean()]
    model_error, baseline_error = (sums / (len(predicted) - 1)).tolist()
    return {"video": {MODEL: model_error, "first_frame": baseline_error}}


def action_errors(predictions: dict[str, np.ndarray], real: np.ndarray, parts: Parts) -> Errors:
    """Return each predictor's error on actions [steps, action_dim]: in all, and by part, as units differ."""
    subjects = {"action": slice(None)}
    if len(parts) > 1:
        subjects |= {f"action.{part.name}": part_columns for part, part_columns in columns(parts)}
    errors = {}
    for subject, subject_columns in subjects.items():
        errors[subject] = {
            predictor: float(np.square(actions - real)[:, subject_columns].mean())
            for predictor, actions in predictions.items()
        }
    return errors


def scores(episodes: Iterable[tuple[int, Errors]]) -> list[dict[str, Any]]:
    """Compare the model with each baseline, given each episode's number of steps and its errors.

    A row has the root mean squared errors over all steps, and counts the episodes in which the model wins.
    """
    comparisons = defaultdict(list)
    for steps, errors in episodes:
        for subject, by_predictor in errors.items():
            for baseline in BASELINES:
                if baseline in by_predictor:
                    comparisons[subject, baseline].append(
                        (steps, by_predictor[MODEL], by_predictor[baseline])
                    )
    rows = []
    for (subject, baseline), by_episode in comparisons.items():
        step_counts, model_errors, baseline_errors = np.array(by_episode).T
        rows.append(
            {
                "of": subject,
                "error": float(np.sqrt(np.average(model_errors, weights=step_counts))),
                "baseline": baseline,
                "baseline_error": float(np.sqrt(np.average(baseline_errors, weights=step_counts))),
                "episodes": len(by_episode),
                "wins": int(np.count_nonzero(model_errors < baseline_errors)),
            }
        )
    return rows


def add_frames(preview: Preview, name: str, frames: Iterable[Any], count: int) -> None:
    """Add a strip of a few evenly spaced frames, uint8 [3, height, width], from among the first `count`."""
    preview.add_frames(name, (np.asarray(frame).transpose(1, 2, 0) for frame in frames), count)


def add_actions(preview: Preview, actions: dict[str, np.ndarray], parts: Parts) -> None:
    """Add a plot for each column of the action, with a line for each array [steps, action_dim] given."""
    titles = []
    for part in parts:
        for index in range(part.size):
            titles.append(f"{part.name} {index}" if part.size > 1 else part.name)
    by_column = np.stack(list(actions.values()), axis=2).swapaxes(0, 1)  # [action_dim, steps, lines]
    for title, values in zip(titles, by_column, strict=True):
        preview.add_plot(title, values, list(actions))
