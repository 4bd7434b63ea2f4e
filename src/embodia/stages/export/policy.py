"""This module exports a checkpoint as a folder that another library loads."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from embodia.checkpoints.policy_ref import PlannedPolicy, StoredPolicy
from embodia.checkpoints.resolve import resolve_checkpoint
from embodia.errors import InputError, unknown_name
from embodia.platform import progress
from embodia.platform.code import code_version
from embodia.platform.storage.files import write_json
from embodia.platform.storage.output import claim, scratch
from embodia.policies import Exported, PolicySettings, inference, policy_types
from embodia.stages.protocol import StageResult


@dataclass
class Export:
    """This stage exports a checkpoint, or a run's last one. By default it is for the policy's own library."""

    policy: str | Path | PlannedPolicy
    to: str | None = None
    embodiment: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def inputs(self) -> dict[str, Any]:
        return {"checkpoint": self._stored.identity, "to": self._library, "embodiment": self.embodiment}

    def check(self) -> None:
        known = {library for kind in policy_types().values() for library in kind.LIBRARIES}
        if self.to is not None and self.to not in known:
            raise unknown_name("library to export to called", self.to, known)
        policy = self._described
        if self._library not in policy.settings.LIBRARIES:
            raise InputError(
                f"{policy.name} is a {policy.settings.type} policy, which {self.to} cannot load. "
                f"Export it to {' or '.join(policy.settings.LIBRARIES)}."
            )
        if self.embodiment is not None and self.embodiment not in policy.robots:
            raise unknown_name("embodiment", self.embodiment, policy.robots)
        takes_one = self._library in policy.settings.SINGLE_ROBOT_LIBRARIES
        if takes_one and self.embodiment is None and len(policy.robots) > 1:
            raise InputError(
                f"An export to {self._library} takes one embodiment, and {policy.name} has "
                f"{', '.join(policy.robots)}. Choose one with --embodiment, or a pipeline's "
                "export.embodiment."
            )

    def run(self, out: str | Path) -> StageResult:
        self.check()
        with claim(out, "export", self.inputs()) as out:
            reused = (out / Exported.FILE).exists()  # it is written last
            if not reused:
                self._write(out)
            self._warn_of_orientations()
            return StageResult(
                out, reused, {"checkpoint": self._stored.name, "out": str(out), "to": self._library}
            )

    @cached_property
    def _stored(self) -> StoredPolicy:
        return resolve_checkpoint(str(self.policy), self.overrides)

    @property
    def _described(self) -> PlannedPolicy:
        """What the checks need to know, which is the same for a policy that is still to be trained."""
        if isinstance(self.policy, PlannedPolicy):
            return self.policy
        spec = self._stored.spec
        return PlannedPolicy(
            self._stored.name, spec.kind, {robot.name: robot.embodiment for robot in spec.robots}
        )

    @property
    def _library(self) -> str:
        settings: PolicySettings = self._described.settings
        if not settings.LIBRARIES:
            raise InputError(f"A {settings.type} policy cannot be exported.")
        return self.to or settings.LIBRARIES[0]

    def _warn_of_orientations(self) -> None:
        """Say how the policy's pictures must lie, as only Embodia reads that from the export."""
        for robot in self._stored.spec.robots:
            stated = robot.embodiment.orientations
            if stated and self.embodiment in (None, robot.name):
                cameras = ", ".join(f"{name} {orientation}" for name, orientation in stated.items())
                progress.say(
                    f"warning: The policy takes its pictures so: {cameras}. Other programs do not flip them "
                    "for it. NVIDIA's and LeRobot's evaluations of LIBERO give mirrored ones."
                )

    def _write(self, out: Path) -> None:
        checkpoint = self._stored.checkpoint
        assert checkpoint
        spec = inference.with_values(checkpoint.as_base(), self._stored.overrides)
        robot = 0 if self.embodiment is None else spec.robot_named(self.embodiment)
        unfinished = scratch(out)
        shutil.rmtree(unfinished, ignore_errors=True)
        spec.kind.export(spec, robot, self._library, unfinished)
        (unfinished / Exported.FILE).unlink(missing_ok=True)  # the base model may itself be an export
        for entry in unfinished.iterdir():
            shutil.rmtree(out / entry.name, ignore_errors=True)
            entry.replace(out / entry.name)
        unfinished.rmdir()
        side_file = Exported(
            step=checkpoint.step,
            settings=spec.settings,
            robots=spec.robots,
            checkpoint=checkpoint.record,
            code=code_version(),
        )
        write_json(out / Exported.FILE, side_file)
