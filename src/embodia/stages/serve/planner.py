"""This module holds the stage in which a planner answers chat requests until it is stopped."""

import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from embodia.checkpoints import planner_ref
from embodia.checkpoints.planner_ref import PlannerRef
from embodia.errors import InputError
from embodia.platform.config.dotted import flatten
from embodia.platform.config.settings import of_section
from embodia.platform.progress import say
from embodia.policies.planning_settings import SECTION, AskingSettings
from embodia.policies.remote import api_key
from embodia.serving import access
from embodia.serving.chat_server import ChatServer
from embodia.stages.protocol import StageResult
from embodia.stages.serve import running

_CAMERAS = f"{SECTION}.cameras"


@dataclass
class ServePlanner:
    """This stage serves a planner's run or folder over OpenAI's chat protocol."""

    planner: str | Path
    host: str = "127.0.0.1"
    port: int = 8000
    overrides: Mapping[str, Any] = field(default_factory=dict)
    ready: Callable[[dict[str, Any]], object] | None = None  # gets the summary, once clients can connect
    stop: threading.Event = field(default_factory=threading.Event)
    tls_cert: str | Path | None = None
    tls_key: str | Path | None = None

    def inputs(self) -> dict[str, Any]:
        return {"planner": self._ref.identity}

    def check(self) -> None:
        access.bind(self.host, self.port, api_key()).close()
        access.tls_context(self.tls_cert, self.tls_key)
        self._settings()

    def run(self, out: str | Path = ".") -> StageResult:
        """Serve until `stop` is set, or until SIGINT or SIGTERM. Nothing is written to `out`."""
        key = api_key()
        tls = access.tls_context(self.tls_cert, self.tls_key)
        with (
            access.bind(self.host, self.port, key) as bound,
            closing(ChatServer(self._ref, self._settings(), key, tls)) as server,
        ):
            say("Loading the planner.")
            server.load()
            summary = {
                "address": f"{running.address('https' if tls else 'http', self.host, bound)}/v1",
                "checkpoint": self._ref.name,
                "model": server.model,
                "cameras": list(dict.fromkeys(name for names in self._tuned_on for name in names)),
            }
            running.until_stopped(
                server.listening(bound), self.stop, lambda: self.ready and self.ready(summary)
            )
        return StageResult(Path(out), False, summary)

    @cached_property
    def _ref(self) -> PlannerRef:
        return planner_ref.resolve(str(self.planner))

    @property
    def _tuned_on(self) -> list[list[str]]:
        return [[camera.name for camera in cameras] for cameras in self._ref.camera_sets]

    def _settings(self) -> AskingSettings:
        for key in flatten(self.overrides).keys() - {_CAMERAS}:
            raise InputError(f"A planner's server takes only {_CAMERAS}, and not {key}. Remove the key.")
        settings = of_section(SECTION, AskingSettings, self.overrides)
        if settings.cameras and len(settings.cameras) not in map(len, self._tuned_on):
            raise InputError(
                f"{_CAMERAS} needs a client's camera for each that {self._ref.name} was tuned on, in this "
                f"order: {'; or '.join(map(', '.join, self._tuned_on)) or 'none'}."
            )
        return settings
