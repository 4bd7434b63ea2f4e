"""This module turns one connection's requests into situations, and the policy's chunks into replies."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embodia.embodiment import Situation
from embodia.policies.profile import Profile
from embodia.policies.remote import Malformed, messages, wire
from embodia.policies.remote.metadata import ServerMetadata
from embodia.realtime.watcher import Watcher
from embodia.serving import adapter, client_fit, clients
from embodia.serving.adapter import Adapter
from embodia.serving.client_plan import ClientPlan
from embodia.serving.clients import Client
from embodia.serving.settings import Rules

MAX_TASK_TOKENS = 2048  # a task in ASCII that is within the limit on characters has fewer


@dataclass(frozen=True)
class Request:
    """This is a request that has been read and checked."""

    situation: Situation
    wants_whole_chunk: bool
    adapter: Adapter | None  # if it comes from another project's client
    warnings: list[str]  # each is given once on a connection
    has_step: bool  # whether the client counts its episode's steps


class Conversation:
    """A conversation holds what the server remembers of one connection."""

    def __init__(self, metadata: ServerMetadata, rules: Rules) -> None:
        self._metadata = metadata
        self._embodiment = metadata.embodiment
        self._profile = metadata.profile or Profile.unknown(metadata.embodiment)
        self._rules = rules
        self._watcher = Watcher(self._embodiment, self._profile)
        self._adapters: dict[str, Adapter | None] = {}  # by the name of the client whose keys were sent
        self._warnings: list[str] = []  # about the client, until the next reply takes them
        self._requests = 0
        self._steps_sent = 1  # in the latest reply
        self._plan = ClientPlan(rules.planner, rules.episode_gap) if rules.planner else None

    def read(self, frame: bytes | str) -> Request:
        """Read a request, or raise `Malformed`."""
        message = wire.unpack(frame)
        translator = self._adapter_for(message)
        if translator:
            message = translator.request(message)
        # Other projects' clients cannot be given a prompt, so they also fall back on the training data's.
        task = self._rules.task or (self._profile.task if translator else None)
        if task and message.get("prompt") in (None, ""):
            message["prompt"] = task
        if "prompt" not in message:
            raise Malformed("'prompt' is missing. Send the task under it, or serve with --task TEXT.")
        situation = messages.situation(message, self._embodiment, self._metadata.past, self._requests)
        check_task(situation.task, self._rules)
        if translator and situation.previous_actions is not None:
            situation = replace(
                situation, previous_actions=translator.from_client(situation.previous_actions)
            )
        self._requests += 1
        warnings = self._warnings + self._watcher.check(situation.history[-1], self._steps_sent)
        self._warnings = []
        return Request(
            situation, messages.wants_whole_chunk(message), translator, warnings, "step" in message
        )

    async def for_policy(self, request: Request) -> Situation:
        """Return what the policy is told. Under a planner, a subtask replaces the client's prompt."""
        if self._plan is None:
            return request.situation
        return await self._plan.with_subtask(request.situation, request.has_step)

    def close(self) -> None:
        """End the client's episode."""
        if self._plan:
            self._plan.close()

    def actions(self, request: Request, chunk: np.ndarray) -> np.ndarray:
        """Return the actions to reply with, [steps, action_dim], given the policy's whole chunk."""
        if self._plan:
            self._plan.note_reply()
        if self._rules.limits:
            # Clipping would hide an infinite action, which must be refused.
            limited = self._rules.limits.limit_chunk(chunk, request.situation.history[-1].state)
            chunk = np.where(np.isfinite(chunk), limited, chunk)
        executed = chunk[: self._metadata.executed_length]
        self._steps_sent = len(executed)
        actions = chunk if request.wants_whole_chunk else executed
        return request.adapter.reply(chunk, len(actions)) if request.adapter else actions

    def _adapter_for(self, message: Mapping[str, Any]) -> Adapter | None:
        """Return the adapter for another project's client, or raise `Malformed` if it cannot be answered."""
        if self._rules.client == clients.OWN_KEYS or "history" in message:  # only our own clients send that
            return None
        named_first = sorted(clients.CLIENTS.values(), key=lambda client: client.name != self._rules.client)
        client = next((client for client in named_first if client.has_keys_of(message)), None)
        if client is None:
            return None
        if self._is_nvidias_droid_request(client, message):
            if not self._requests:
                self._warn_if_misled(clients.DROID_POSITIONS)
            return None
        if client.name not in self._adapters:
            self._adapters[client.name] = self._new_adapter(client, message)
        return self._adapters[client.name]

    def _is_nvidias_droid_request(self, client: Client, message: Mapping[str, Any]) -> bool:
        """Tell whether DROID's keys come with all three cameras, as from clients that execute positions.

        openpi's example with a camera added looks the same. Its own assertion stops it at any reply but one
        of its length, so only a request that would get such a reply is taken for the example's.
        """
        if client is not clients.DROID or self._rules.client == client.name:
            return False
        would_run = self._metadata.executed_length == client.steps and client.has_sizes_of(message)
        return client.cameras[-1] in message and not would_run

    def _new_adapter(self, client: Client, message: Mapping[str, Any]) -> Adapter | None:
        """Decide at a connection's first request whether it comes from `client`, and may be answered."""
        is_named = client.name == self._rules.client
        has_own_keys = not is_named and self._has_own_keys(message)
        if has_own_keys:
            if client.cameras == (messages.TILED,) and any(
                camera.name == "image" for camera in self._embodiment.cameras
            ):
                return None  # the key of the tiled picture is that of the policy's own camera
            if not client_fit.has_widths_of(client, self._embodiment) or not client.has_sizes_of(message):
                return None
            has_own_keys = client is not clients.DROID  # a mistake about velocities is too dangerous
        refusal = adapter.refusal(client, self._embodiment, is_vouched_for=is_named or has_own_keys)
        if not refusal and has_own_keys and client_fit.converts(client, self._embodiment):
            # Either guess would silently move the gripper wrongly for one of the two possible senders.
            refusal = (
                "Its gripper has other values than the policy's. "
                f"To convert them, serve with --client {client.name}."
            )
        if refusal:
            raise Malformed(
                f"This request looks like one from {client.title}. {refusal} If it is from a program of your "
                f"own that expects the policy's actions, serve with --client {clients.OWN_KEYS}."
            )
        if has_own_keys:
            self._warn_if_misled(client)
        return Adapter(client, self._embodiment, self._profile, self._rules.pictures, has_own_keys)

    def _warn_if_misled(self, client: Client) -> None:
        """Warn about a request that gets the policy's own numbers, if it may be from a client with others.

        It is not refused, because programs that were written for this server send the same keys.
        """
        differences = client_fit.differences(client, self._embodiment)
        if differences:
            self._warnings.append(
                f"The request has the keys of {client.title}, but {'; '.join(differences)}. Nothing is "
                f"converted. If it is from that client, serve with --client {client.name}. If it is from a "
                f"program of your own, --client {clients.OWN_KEYS} ends this warning."
            )

    def _has_own_keys(self, message: Mapping[str, Any]) -> bool:
        """Tell whether a request is complete as it is, under the keys that this policy takes from anyone."""
        try:
            messages.situation(message, self._embodiment, past=0, count=0)
        except Malformed:
            return False
        return True


def check_task(task: str, rules: Rules) -> None:
    """Raise `Malformed` for a task of so many tokens that it would hold up the other clients."""
    tokens = rules.count_tokens(task) if rules.count_tokens else 0
    if tokens > MAX_TASK_TOKENS:
        raise Malformed(f"'prompt' makes {tokens} tokens, over the limit of {MAX_TASK_TOKENS}. Shorten it.")
