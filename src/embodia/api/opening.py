"""This module opens a policy or a data set in the caller's own process, as a notebook wants."""

from typing import TYPE_CHECKING

from embodia.api.arguments import Location, Overrides, keys, text

if TYPE_CHECKING:
    from embodia.checkpoints.loaded_policy import LoadedPolicy
    from embodia.datasets.episode_view import EpisodeDataset


def load_policy(
    policy: Location,
    *,
    embodiment: str | None = None,
    card: Location | None = None,
    compile: bool | None = None,
    overrides: Overrides = None,
) -> "LoadedPolicy":
    """Load anything that `embodia eval` takes as a POLICY. Of a run, the last checkpoint is loaded.

    The result's `act` takes an observation, and returns the actions to execute next.
    """
    from embodia.checkpoints.loaded_policy import LoadedPolicy
    from embodia.checkpoints.resolve import resolve

    found = resolve(str(policy), card=text(card), embodiment=embodiment, overrides=keys(overrides))
    return LoadedPolicy(found[-1], compile)


def open_dataset(path: Location, *, card: Location | None = None) -> "EpisodeDataset":
    """Open a LeRobot data set as a sequence of episodes, with its edits applied.

    `card` describes one that `ingest` did not make, in place of the card that `ingest` would choose.
    """
    from embodia.datasets.card import load_card
    from embodia.datasets.episode_view import EpisodeDataset

    return EpisodeDataset(path, load_card(str(card)) if card else None)
