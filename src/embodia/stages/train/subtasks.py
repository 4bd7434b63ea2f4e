"""This module tells the user which subtasks a policy's training takes, and who labelled them."""

from collections.abc import Sequence

from embodia.datasets import subtasks
from embodia.datasets.windows import Windows
from embodia.platform import progress


def say_subtasks(sources: Sequence[Windows]) -> None:
    """Describe each data set's subtasks, if the recipe trains on any, and warn where there are none."""
    for source in sources:
        if not source.subtask_share:
            continue
        name = source.dataset.name
        labelled = list(filter(None, map(source.dataset.subtasks, source.episodes)))
        if labelled:
            credits = subtasks.describe_credits(subtasks.count_by_credit(labelled))
            progress.say(
                f"{name}: {len(labelled):,} of the {len(source.episodes):,} training episodes have subtasks "
                f"({credits}). {source.subtask_share:.0%} of their samples get the subtask as their task."
            )
        else:
            progress.say(
                f"warning: {name} has no subtasks, so data.subtasks changes nothing for it. Set some with "
                "`embodia view` or `embodia edit`."
            )
