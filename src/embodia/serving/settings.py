"""This module holds the user's choices about the requests that a server answers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import Field, PositiveFloat

from embodia.policies.planning_settings import LiveAskingSettings
from embodia.policies.profile import Flip
from embodia.realtime.limits import Limits
from embodia.realtime.live_plan import BackgroundPlanner
from embodia.schema import Schema

_EPISODE_GAP = 5.0  # seconds


class ClientSettings(Schema):
    """These settings, under `client` in --set, say how another project's pictures reach the policy."""

    cameras: dict[str, str] = Field(default_factory=dict)
    """This gives the client's camera for one of the policy's, as in `client.cameras.top=cam_low`. By default
    cameras are matched by name, then wrist to wrist, and the rest in order."""
    flip: Flip | None = None
    """This flips the client's pictures: `vertical` reverses their rows, `horizontal` their columns, and
    `both` turns them by 180 degrees. By default they are flipped so that they lie as the training data's
    do."""


class ServeAskingSettings(LiveAskingSettings):
    """These settings add the silence after which a client that sends no step is in a new episode."""

    episode_gap: PositiveFloat = _EPISODE_GAP
    """In `serve`, a client that sends no `step` begins a new episode after this many seconds of silence."""


@dataclass(frozen=True)
class Rules:
    """These rules hold for every connection to one server."""

    client: str | None = None  # the client that the user named
    pictures: ClientSettings = field(default_factory=ClientSettings)
    task: str | None = None  # for a request without a prompt
    limits: Limits | None = None
    count_tokens: Callable[[str], int] | None = None  # of a task, if the policy's work grows with them
    planner: BackgroundPlanner | None = None
    episode_gap: float = _EPISODE_GAP
