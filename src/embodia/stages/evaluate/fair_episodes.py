"""This module chooses the recorded episodes on which several policies can be compared fairly."""

from collections.abc import Mapping

import numpy as np

from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import episode_column
from embodia.datasets.held_out import real_episodes
from embodia.errors import InputError
from embodia.lineage import splits
from embodia.policies.lineage import PolicyRecord


def choose(policies: Mapping[str, PolicyRecord], dataset: Dataset, most: int) -> tuple[list[int], list[str]]:
    """Return up to `most` episodes that none of the policies trained on, and notes for the user."""
    unseen = set(np.intersect1d(dataset.kept, real_episodes(dataset)).tolist())
    if not unseen:
        raise InputError(f"Every episode of {dataset.root} is dropped or generated. Give real recordings.")
    held_out = set(dataset.edits.having("held_out"))
    notes = []
    for name, policy in policies.items():
        reason, own_unseen = splits.unseen_episodes(policy, dataset)
        unseen.intersection_update(own_unseen)
        if not unseen:
            raise InputError(
                f"No episode of {dataset.root} is left to score, as {name}, its ancestors or the policies "
                "before it trained on each. Record new episodes and add them with `embodia ingest --append`, "
                "or train afresh with --set data.held_out=0.1."
            )
        if reason == "unknown":
            notes.append(f"{name} does not say what it was trained on, so it may have seen these episodes.")
        elif reason == "held_out":
            fraction = policy.trainings()[0].recipe["data"]["held_out"]
            held_out.update(splits.split_of_new_run(dataset, fraction, policy).scored)

    # Later runs will hold out the same episodes, so scores on those stay comparable from week to week.
    chosen = sorted(unseen & held_out or unseen)
    successes = episode_column(dataset.episodes, "success")
    not_failed = [episode for episode in chosen if successes[episode] is not False]
    if 0 < len(not_failed) < len(chosen):
        notes.append(f"Failed episodes are not scored, which leaves out {len(chosen) - len(not_failed)}.")
        chosen = not_failed
    if len(chosen) > most:
        notes.append(f"{most} of {len(chosen)} episodes are scored. --episodes takes more.")
        chosen = [chosen[index] for index in np.linspace(0, len(chosen) - 1, most).round().astype(int)]
    return chosen, notes
