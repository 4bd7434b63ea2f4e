"""This module holds the user's choices about the requests that a server answers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import Field

from embodia.policies.profile import Flip
from embodia.realtime.limits import Limits
from embodia.schema import Schema


class ClientSettings(Schema):
    """These settings, under `client` in --set, say how another project's pictures reach the policy."""

    cameras: dict[str, str] = Field(default_factory=dict)  # the client's camera for each of the policy's
    flip: Flip | None = None  # by default, the one that turns them as the training data's are


@dataclass(frozen=True)
class Rules:
    """These rules hold for every connection to one server."""

    client: str | None = None  # the client that the user named
    pictures: ClientSettings = field(default_factory=ClientSettings)
    task: str | None = None  # for a request without a prompt
    limits: Limits | None = None
    count_tokens: Callable[[str], int] | None = None  # of a task, if the policy's work grows with them
