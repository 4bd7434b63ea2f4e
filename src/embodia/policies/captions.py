"""This module splits an instruction into the wordings that a policy is given one at a time."""

from embodia.datasets.episode import CAPTION_SEPARATOR


def captions(task: str) -> list[str]:
    """Split a task into its wordings, or return one empty caption if it has none.

    An unlabelled DROID episode has separators and nothing between them.
    """
    wordings = [wording.strip() for wording in task.split(CAPTION_SEPARATOR) if wording.strip(" |\t\n")]
    return wordings or [""]
