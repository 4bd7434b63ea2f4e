"""This module tells the user which subtasks a training run takes, and who labelled them."""

from collections.abc import Sequence

from embodia.datasets import subtasks
from embodia.datasets.windows import Windows
from embodia.errors import InputError
from embodia.platform import progress
from embodia.training.planning.moments import labelled


def require_subtasks(windows: Windows) -> None:
    """Refuse a data set from which a planner would have nothing to learn."""
    if not len(labelled(windows)):
        root = windows.dataset.root
        raise InputError(
            f"A planner learns from subtasks, and none of the {len(windows.episodes):,} episodes of {root} "
            f"that it would train on has any. Label them in `embodia view {root}` or with `embodia edit`, or "
            "ingest recordings that have them."
        )


def say_for_planner(sources: Sequence[Windows]) -> None:
    """Say how many episodes a planner leaves out for lack of subtasks, and how many have a model's."""
    for windows in sources:
        dataset = windows.dataset
        labels = [dataset.subtasks(episode) for episode in windows.episodes.tolist()]
        among = f"of the {len(labels):,} training episodes of {dataset.name}"
        if () in labels:
            progress.say(f"warning: {labels.count(()):,} {among} have no subtasks, and are left out.")
        by_model = sum(any(subtask.by == "model" for subtask in own) for own in labels)
        if by_model:
            progress.say(f"{by_model:,} {among} have model-labelled subtasks, which count as right.")


def say_for_policy(sources: Sequence[Windows]) -> None:
    """Describe each data set's subtasks, if the recipe trains on any, and warn where there are none."""
    for source in sources:
        if not source.subtask_share:
            continue
        name = source.dataset.name
        labels = list(filter(None, map(source.dataset.subtasks, source.episodes)))
        if labels:
            credits = subtasks.describe_credits(subtasks.count_by_credit(labels))
            progress.say(
                f"{name}: {len(labels):,} of the {len(source.episodes):,} training episodes have subtasks "
                f"({credits}). {source.subtask_share:.0%} of their samples get the subtask as their task."
            )
        else:
            progress.say(
                f"warning: {name} has no subtasks, so data.subtasks changes nothing for it. Set some with "
                "`embodia view` or `embodia edit`."
            )
