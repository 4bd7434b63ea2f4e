"""This module opens a policy, a server or a data set in the caller's own process."""

from typing import TYPE_CHECKING

from embodia.api.arguments import Location, Overrides, keys, require_positive, text
from embodia.errors import InputError

if TYPE_CHECKING:
    from embodia.checkpoints.loaded_policy import LoadedPolicy
    from embodia.datasets.episode_view import EpisodeDataset
    from embodia.realtime.client import Client


def open_dataset(path: Location, *, card: Location | None = None) -> "EpisodeDataset":
    """Open a LeRobot data set as a sequence of episodes, with its edits applied.

    `card` describes one that `ingest` did not make, in place of the card that `ingest` would choose.
    """
    from embodia.datasets.card import load_card
    from embodia.datasets.episode_view import EpisodeDataset

    return EpisodeDataset(path, load_card(str(card)) if card else None)


def load_policy(
    policy: Location,
    *,
    embodiment: str | None = None,
    card: Location | None = None,
    compile: bool | None = None,
    overrides: Overrides = None,
) -> "LoadedPolicy":
    """Load any POLICY into this process. Of a run, the last checkpoint is loaded.

    `embodiment`, `card` and `compile` are as for `embodia serve`, and `overrides` holds inference settings.
    The policy's `act` takes an observation, and returns the actions to execute next.
    """
    from embodia.checkpoints.loaded_policy import LoadedPolicy
    from embodia.checkpoints.resolve import resolve

    found = resolve(str(policy), card=text(card), embodiment=embodiment, overrides=keys(overrides))
    return LoadedPolicy(found[-1], compile)


def connect(
    address: str, task: str, *, timeout: float = 10, jpeg: bool = False, limits: Overrides = None
) -> "Client":
    """Connect a robot's own control loop to `embodia serve` or another openpi server. This needs no torch.

    The client's `act` takes an observation at each step, and returns one action without waiting. `task` is
    the instruction. The policy counts as gone after `timeout` seconds without an answer. With `jpeg`,
    pictures travel compressed. `limits` may hold `low`, `high` and `max_step`, as for `drive`.
    """
    from embodia.platform.config import settings
    from embodia.policies.remote import client
    from embodia.realtime.client import Client
    from embodia.realtime.limits import LimitSettings

    require_positive(timeout=timeout)
    if not client.is_address(address):
        raise InputError(f"{address} is not the address of a server. An example: ws://localhost:8000")
    chosen = settings.validate(keys(limits), {}, LimitSettings, lambda _: "`limits`")
    return Client(client.describe(address, None, robot_required=False), task, chosen, timeout, jpeg)
