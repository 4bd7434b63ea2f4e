"""This module finds the folder of a run, of imitation or of reinforcement learning.

A run with the same inputs goes on, also to more steps.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from embodia.checkpoints import Checkpoint, resuming
from embodia.pipeline.folders import Folder, Folders, stored_form
from embodia.policies import inference
from embodia.training.recipe import Recipe


def find(
    folders: Folders,
    name: str,
    stage: str,
    inputs: Mapping[str, Any],
    recipe: Recipe,
    siblings: Sequence[Recipe],
) -> tuple[Folder, list[Checkpoint]]:
    """Return a finished run's folder, else the furthest that can go on, else a new one called `name`.

    Only a finished one comes with checkpoints. `siblings` are the job's recipes that learn the same.
    """
    steps = recipe.steps
    unfinished: list[tuple[int, Folder]] = []
    for folder in _suitable(folders.find(stage, inputs), recipe, siblings):
        step = max((checkpoint.step for checkpoint in resuming.readable(folder.path)), default=0)
        # Any other checkpoint was on its way to more steps, under their schedule.
        aimed_here = steps in (folder.record.recipe.get("steps"), *folder.record.reached)
        saved = checkpoints_up_to(folder.path, steps) if aimed_here else []
        if saved:
            return folder, saved
        if not folder.is_borrowed and (step < steps or (step == steps and aimed_here)):
            unfinished.append((step, folder))
    if unfinished:
        step, folder = max(unfinished, key=lambda step_and_folder: step_and_folder[0])
        if step:
            folder.reason = f"from step {step}"
    else:
        folder = folders.add(name, stage, inputs)
    return folder, []


def _suitable(candidates: Sequence[Folder], recipe: Recipe, siblings: Sequence[Recipe]) -> list[Folder]:
    """Narrow down folders that have the recipe's inputs. Those with its inference settings come first."""
    values = stored_form(recipe.model_dump(mode="json"))
    # Keys that a run may change as it goes, such as `steps`, part two runs only if the sweep is over them.
    dumps = [stored_form(sibling.model_dump(mode="json")) for sibling in siblings]
    must_match = {key for key in values if any(dump.get(key) != values[key] for dump in dumps)}
    inference_keys = {inference.PREFIX + key for key in recipe.policy.INFERENCE_KEYS}
    must_match -= inference_keys
    # The recipe has no value that could undo an inference key which it has dropped.
    must_match |= inference_keys - values.keys()

    def count_differences(folder: Folder, keys: set[str]) -> int:
        return len([key for key in keys if folder.record.recipe.get(key) != values.get(key)])

    matching = [folder for folder in candidates if not count_differences(folder, must_match)]
    return sorted(matching, key=lambda folder: count_differences(folder, inference_keys))


def checkpoints_up_to(run: Path, steps: int) -> list[Checkpoint]:
    """Return the run's checkpoints up to that of `steps`, or none if that one is missing."""
    saved = [checkpoint for checkpoint in resuming.readable(run) if checkpoint.step <= steps]
    return saved if saved and saved[-1].step == steps and saved[-1].seems_intact else []
