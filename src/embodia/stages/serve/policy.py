"""This module holds the serve stage, in which one policy answers robots until it is stopped."""

import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from embodia.checkpoints import planner_ref
from embodia.checkpoints.loading import PolicyCache
from embodia.checkpoints.planner_ref import PlannerRef
from embodia.checkpoints.policy_ref import StoredPolicy
from embodia.checkpoints.resolve import resolve_stored
from embodia.embodiment import Embodiment, list_parts, width
from embodia.errors import InputError, unknown_name
from embodia.lineage import profiles
from embodia.platform.config.dotted import is_within
from embodia.platform.config.settings import of_section
from embodia.platform.progress import say
from embodia.policies import chunks, planning_settings
from embodia.policies.base_model import digest
from embodia.policies.profile import Profile
from embodia.policies.protocols import CountsTokens
from embodia.policies.remote import Malformed, api_key, messages
from embodia.policies.remote.metadata import ServerMetadata
from embodia.realtime import limits
from embodia.realtime.limits import Limits, LimitSettings
from embodia.realtime.live_plan import BackgroundPlanner
from embodia.realtime.warm_up import blank_situation, warm_up
from embodia.schema import stable_dump
from embodia.serving import access, adapter, clients
from embodia.serving.batcher import Batcher
from embodia.serving.conversation import check_task
from embodia.serving.server import Server
from embodia.serving.settings import ClientSettings, Rules, ServeAskingSettings
from embodia.stages.protocol import StageResult
from embodia.stages.serve import running

_CLIENT_SECTION = "client"  # of --set


@dataclass
class Serve:
    """This stage serves a policy, or a run's last checkpoint, over openpi's websocket protocol."""

    policy: str | Path
    host: str = "127.0.0.1"
    port: int = 8000
    card: str | None = None
    embodiment: str | None = None
    compile: bool | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    ready: Callable[[dict[str, Any]], object] | None = None  # gets the summary, once clients can connect
    stop: threading.Event = field(default_factory=threading.Event)
    task: str | None = None
    client: str | None = None
    limit: bool = False
    tls_cert: str | Path | None = None
    tls_key: str | Path | None = None
    planner: str | Path | None = None

    def inputs(self) -> dict[str, Any]:
        return {"policy": self._stored.identity, "embodiment": self.embodiment}

    def check(self) -> None:
        access.bind(self.host, self.port, api_key()).close()
        access.tls_context(self.tls_cert, self.tls_key)
        self._rules()

    def run(self, out: str | Path = ".") -> StageResult:
        """Serve until `stop` is set, or until SIGINT or SIGTERM. Nothing is written to `out`."""
        key = api_key()
        tls = access.tls_context(self.tls_cert, self.tls_key)
        with access.bind(self.host, self.port, key) as bound, ExitStack() as stack:
            rules = self._rules()
            robot, embodiment = self._stored.only_robot()
            say(_conventions(embodiment))
            say("Loading the policy, and warming it up.")
            policy = PolicyCache(compile=self.compile).load(self._stored)
            if isinstance(policy, CountsTokens):
                rules = replace(rules, count_tokens=partial(policy.count_tokens, robot))
            self._check_task(rules)
            if rules.planner:
                stack.enter_context(closing(rules.planner)).start().result()
            with closing(Batcher(partial(chunks.whole_chunks, policy, robot))) as batcher:
                blank = blank_situation(embodiment, self._stored.past, self.task or self._profile.task)
                chunk_length = warm_up(batcher.compute, blank, batched=True)
                metadata = self._metadata(rules, chunk_length, chunks.executed_length(policy))
                summary = self._summary(bound, metadata)
                listening = Server(batcher, metadata, key, rules, tls).listening(bound)
                running.until_stopped(listening, self.stop, lambda: self.ready and self.ready(summary))
        return StageResult(Path(out), False, summary)

    @cached_property
    def _stored(self) -> StoredPolicy:
        ours = (limits.SECTION, _CLIENT_SECTION, planning_settings.SECTION)
        overrides = {key: value for key, value in self.overrides.items() if not is_within(key, ours)}
        return resolve_stored(
            str(self.policy), card=self.card, embodiment=self.embodiment, overrides=overrides
        )

    @cached_property
    def _profile(self) -> Profile:
        robot, _ = self._stored.only_robot()
        return profiles.of_policy(self._stored, robot, self.card)

    @cached_property
    def _planning(self) -> ServeAskingSettings:
        if self.planner is None:
            planning_settings.refuse_without_planner(self.overrides)
        return of_section(planning_settings.SECTION, ServeAskingSettings, self.overrides)

    @cached_property
    def _planner(self) -> PlannerRef | None:
        return None if self.planner is None else planner_ref.resolve(str(self.planner), self._planning)

    def _rules(self) -> Rules:
        """Check the user's choices against the policy, which need not be loaded for that."""
        _, embodiment = self._stored.only_robot()
        pictures = of_section(_CLIENT_SECTION, ClientSettings, self.overrides)
        cameras = [camera.name for camera in embodiment.cameras]
        for camera in pictures.cameras:
            if camera not in cameras:
                raise unknown_name("camera of the policy called", camera, cameras)
        if self.client not in (None, clients.OWN_KEYS):
            if self.client not in clients.CLIENTS:
                raise unknown_name("client", str(self.client), [*clients.CLIENTS, clients.OWN_KEYS])
            refusal = adapter.refusal(clients.CLIENTS[self.client], embodiment, is_vouched_for=True)
            if refusal:
                raise InputError(refusal)
        chosen = self._planning
        rules = Rules(self.client, pictures, self.task, self._limits(), episode_gap=chosen.episode_gap)
        ref = self._planner
        if ref is None:
            return rules
        questioner = ref.questioner(embodiment.cameras, chosen)
        return replace(rules, planner=BackgroundPlanner(ref.load, ref.is_served, questioner, chosen))

    def _limits(self) -> Limits | None:
        """Return the limits to apply, if --limit or one of their keys asks for any."""
        chosen, _ = LimitSettings.split_from(self.overrides)
        if not self.limit and chosen == LimitSettings():
            return None
        _, embodiment = self._stored.only_robot()
        found = Limits(embodiment, self._profile, chosen)
        if found.are_unknown:
            raise InputError(
                f"--limit needs the range of the training data, which {self._stored.name} does not hold. "
                "Give that data set with --card, or --set limits.low, limits.high and limits.max_step."
            )
        return found

    def _check_task(self, rules: Rules) -> None:
        try:
            check_task(messages.prompt({"prompt": self.task or ""}), rules)
        except Malformed as error:
            raise InputError(f"--task is too long: {error}") from error

    def _metadata(self, rules: Rules, chunk_length: int, executed_length: int | None) -> ServerMetadata:
        policy = self._stored
        applied = rules.limits.describe() if rules.limits else None
        # Limits and a planner change the actions, so results with and without them are kept apart.
        identity = digest([policy.identity, applied]) if applied else policy.identity
        if self._planner:
            identity = digest([identity, self._planner.identity, stable_dump(self._planning)])
        return ServerMetadata(
            identity=identity,
            step=policy.step,
            embodiment=policy.only_robot()[1],
            past=policy.past,
            chunk_length=chunk_length,
            executed_length=executed_length,
            profile=self._profile,
            limits=applied,
            planner=self._planner.name if self._planner else None,
        )

    def _summary(self, bound: socket.socket, metadata: ServerMetadata) -> dict[str, Any]:
        embodiment = metadata.embodiment
        return {
            "address": running.address("wss" if self.tls_cert else "ws", self.host, bound),
            "checkpoint": self._stored.name,
            "cameras": [camera.name for camera in embodiment.cameras],
            "state": width(embodiment.state),
            "actions": [metadata.executed_length or metadata.chunk_length, width(embodiment.action)],
            "chunk_length": metadata.chunk_length,
            "limits": metadata.limits,
            "planner": metadata.planner,
        }


def _conventions(embodiment: Embodiment) -> str:
    """Describe the policy's numbers, as the protocol gives a client no way to say what its own mean."""
    return (
        f"The policy runs at {embodiment.fps:g} Hz. No unit is converted, so clients must use these:\n"
        f"  state:  {list_parts(embodiment.state)}\n"
        f"  action: {list_parts(embodiment.action)}"
    )
