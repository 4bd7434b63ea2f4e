"""This module decides what --planner means, and refers to a planner in a form that workers can be sent."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ValidationError

from embodia.checkpoints.planners import resolve_planner
from embodia.embodiment import Camera
from embodia.errors import InputError
from embodia.policies.base_model import digest
from embodia.policies.lineage import PolicyRecord
from embodia.policies.planning import Planner
from embodia.policies.planning_settings import SECTION, AskingSettings, CameraSets, Questioner
from embodia.policies.remote import ServerFault, chat, client
from embodia.schema import Schema

SIMULATOR = "simulator"  # as --planner of `eval`, this stands for the simulator's true subtasks

_SERVER_KEYS = ("model", "timeout", "jpeg", "request")


class PlannerMetadata(Schema):
    """This metadata is what our chat server says of its planner, in the list of models."""

    identity: str
    camera_sets: CameraSets


@dataclass(frozen=True)
class PlannerRef:
    """A planner's reference names a model in files or behind a chat server, and holds no weights."""

    name: str
    identity: str  # of its weights, or of the server and its model
    camera_sets: CameraSets
    load: Callable[[], Planner]
    is_served: bool = False
    record: PolicyRecord | None = None  # its entry in the lineage of results

    def questioner(self, offered: Sequence[Camera], settings: AskingSettings) -> Questioner:
        """Fit the planner to the cameras that a robot offers, or refuse."""
        return Questioner.of(offered, self.camera_sets, settings)


def resolve(name: str, settings: AskingSettings | None = None) -> PlannerRef:
    """Return the planner that `name` stands for: a run, a model's folder or name, or a chat server."""
    settings = settings or AskingSettings()
    if chat.is_address(name):
        return _served(chat.base_address(name), settings)
    if client.is_address(name):
        raise InputError(f"{name} is a policy server. A planner's address starts with http:// or https://.")
    if name == SIMULATOR:
        raise InputError(
            f"Only `embodia eval` follows a simulator's subtasks. For a folder, write ./{SIMULATOR}."
        )
    _refuse_server_keys(name, settings)
    stored = resolve_planner(name)
    record = stored.record
    return PlannerRef(record.location, record.identity, stored.camera_sets, stored.load, record=record)


def refuse_second_planner(policies: Iterable[object]) -> None:
    """Refuse a policy server that has its own planner, which would take each subtask for a whole task."""
    for policy in policies:
        if isinstance(policy, client.ServedPolicy) and policy.planner:
            raise InputError(
                f"{policy.name} has a planner of its own. Give --planner there or here, not both."
            )


def _refuse_server_keys(name: str, settings: AskingSettings) -> None:
    """Refuse the settings of a chat server, for a planner that is none."""
    for key in _SERVER_KEYS:
        if key in settings.model_fields_set:
            raise InputError(f"{SECTION}.{key} is for a chat server, and {name} is none. Remove the key.")


def _served(address: str, settings: AskingSettings) -> PlannerRef:
    try:
        entry = chat.RemotePlanner(address, settings).model()
    except ServerFault as fault:
        raise InputError(f"{fault} Check the address, and that the server is running.") from fault
    model = str(entry["id"])
    load = partial(chat.RemotePlanner, address, settings.model_copy(update={"model": model}))
    ours = _metadata(address, entry.get(chat.OUR_KEY))
    identity = digest([ours.identity] if ours else [address, model])
    name = f"{model} at {address}"
    record = PolicyRecord(
        kind="server", location=name, identity=identity, serves=ours.identity if ours else None
    )
    return PlannerRef(name, identity, ours.camera_sets if ours else (), load, is_served=True, record=record)


def _metadata(address: str, values: Any) -> PlannerMetadata | None:
    try:
        return None if values is None else PlannerMetadata.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{address} is served by another version of Embodia. Use the same one.") from error
