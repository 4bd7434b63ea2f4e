"""This module defines the metadata that our server sends to each client when it connects."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter

from embodia.embodiment import Embodiment, Orientation
from embodia.policies.profile import Profile
from embodia.schema import Schema

# Clients of version 0.1.0 refuse any other key under `KEY`, so the rest lie beside it.
_ORIENTATIONS = "orientations"  # of the embodiment's cameras
_UNDER_KEY = ("version", "identity", "step", "embodiment", "past")


class ServerMetadata(Schema):
    """This metadata describes the served policy. A server of version 0.1.0 lacks the optional keys."""

    KEY: ClassVar[str] = "embodia"

    version: int = 1
    identity: str
    step: int | None
    embodiment: Embodiment
    past: NonNegativeInt  # the policy sees this many earlier observations
    chunk_length: PositiveInt | None = None  # the actions in a whole chunk
    executed_length: PositiveInt | None = None  # the first of them, which a reply holds by default
    profile: Profile | None = None
    limits: dict[str, list[float | None]] | None = None  # those that the server applies
    # This names the planner that turns each prompt into subtasks.
    planner: str | None = Field(default=None, exclude_if=lambda value: value is None)

    def as_message(self) -> dict[str, Any]:
        """Return the map that a server sends."""
        message = self.model_copy(update={"embodiment": self.embodiment.unoriented}).model_dump(mode="json")
        if self.embodiment.orientations:
            message[_ORIENTATIONS] = self.embodiment.orientations
        under_key = {key: message.pop(key) for key in _UNDER_KEY}
        return {self.KEY: under_key} | message

    @classmethod
    def of_message(cls, message: Mapping[str, Any]) -> Self | None:
        """Read a server's first message, or return None if the server is not Embodia's."""
        under_key = message.get(cls.KEY)
        if not isinstance(under_key, dict):
            return None
        beside_key = {key: value for key, value in message.items() if key in cls.model_fields}
        metadata = cls.model_validate(beside_key | under_key)
        orientations = TypeAdapter(dict[str, Orientation]).validate_python(message.get(_ORIENTATIONS, {}))
        return metadata.model_copy(update={"embodiment": metadata.embodiment.with_orientations(orientations)})
