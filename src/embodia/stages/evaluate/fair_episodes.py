"""This module chooses the recorded episodes on which several policies can be compared fairly."""

from collections.abc import Mapping

import numpy as np

from embodia.datasets import corrections
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import episode_column
from embodia.datasets.held_out import real_episodes
from embodia.datasets.mix import DataSettings, wanted_episodes
from embodia.errors import InputError
from embodia.lineage import splits
from embodia.policies.lineage import PolicyRecord


def choose(policies: Mapping[str, PolicyRecord], dataset: Dataset, most: int) -> tuple[list[int], list[str]]:
    """Return up to `most` episodes that none of the policies trained on, and notes for the user."""
    unseen = set(np.intersect1d(dataset.kept, real_episodes(dataset)).tolist())
    if not unseen:
        raise InputError(f"Every episode of {dataset.root} is dropped or generated. Give real recordings.")
    held_out = set(dataset.edits.having("held_out"))
    filters = set()  # the `data` sections of the recipes that trained on this data set
    notes = []
    if corrections.column_of(dataset):
        notes.append(f"Where a policy drove in {dataset.name}, the error is from that policy's actions.")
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
            settings = DataSettings(**policy.trainings()[0].recipe["data"])
            held_out.update(splits.split_of_new_run(dataset, settings.held_out, policy).scored)
            filters.add(settings)

    # Later runs will hold out the same episodes, so scores on those stay comparable from week to week.
    chosen = sorted(unseen & held_out or unseen)
    if not filters and len(chosen) < len(unseen):
        notes.append("Only the episodes that are marked as held out are scored.")
    seen_marks = set(dataset.edits.having("held_out")).intersection(dataset.kept.tolist()) - unseen
    if seen_marks:
        notes.append(f"Marked episodes that a policy trained on are not scored: {len(seen_marks)} of them.")
    successes = episode_column(dataset.episodes, "success")
    unwanted = {"failed": {episode for episode in chosen if successes[episode] is False}}
    trainings = [training for policy in policies.values() for training in policy.trainings()]
    unwanted["may have been trained on through a copy"] = splits.copies_of_others(dataset, unseen, trainings)
    if filters:
        wanted = np.concatenate([wanted_episodes(dataset, settings) for settings in filters])
        unwanted["are outside every recipe's filters"] = set(chosen).difference(wanted.tolist())
    for cause, episodes in unwanted.items():
        remaining = [episode for episode in chosen if episode not in episodes]
        if 0 < len(remaining) < len(chosen):
            notes.append(f"Episodes that {cause} are not scored: {len(chosen) - len(remaining)} of them.")
            chosen = remaining
    if len(chosen) > most:
        notes.append(f"{most} of {len(chosen)} episodes are scored. --episodes takes more.")
        chosen = [chosen[index] for index in np.linspace(0, len(chosen) - 1, most).round().astype(int)]
    return chosen, notes
