"""This module decides what a PLANNER on the command line means, unless it is the address of a server."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from embodia.checkpoints import format as checkpoints
from embodia.checkpoints import pretrained
from embodia.checkpoints.format import Checkpoint
from embodia.errors import InputError
from embodia.platform.storage import hub
from embodia.platform.storage.files import location, read_json, read_stored
from embodia.policies import Exported, PolicySpec, parse_settings
from embodia.policies.base_model import digest
from embodia.policies.lineage import PolicyRecord
from embodia.policies.planner_types import PLANNER, PlannerSettings
from embodia.policies.remote import client

if TYPE_CHECKING:
    from embodia.policies.planning import Planner
    from embodia.policies.planning_settings import CameraSets

_CONFIG = "config.json"


@dataclass(frozen=True)
class StoredPlanner:
    """A stored planner lies in files: one of our checkpoints or exports, or any vision-language model."""

    record: PolicyRecord  # its location, its identity, and what it was made from
    spec: PolicySpec
    checkpoint: Checkpoint | None

    @property
    def camera_sets(self) -> "CameraSets":
        """The cameras that it saw of each robot. A model from elsewhere has none."""
        settings = cast(PlannerSettings, self.spec.kind)
        return tuple(dict.fromkeys(settings.seen_by(robot.embodiment).cameras for robot in self.spec.robots))

    def load(self) -> "Planner":
        """Load the model onto this process's device."""
        from embodia.platform import drivers
        from embodia.platform.cluster import worker_pool

        drivers.refuse_unusable_gpu(assigned=worker_pool.assigned_a_gpu())
        settings = cast(PlannerSettings, self.spec.kind)
        if self.checkpoint:
            return settings.load(self.checkpoint.as_base(), self.checkpoint.manifest.precision)
        return settings.load(self.spec, None)


def is_planner(name: str, *, ask_hub: bool = False) -> bool:
    """Tell whether `name` is a planner's run, checkpoint or export, or a vision-language model's folder.

    With `ask_hub`, a name on the hub counts too, and its configuration is fetched. Cosmos3's folder holds a
    policy as well, and counts as that.
    """
    with suppress(InputError, OSError):
        if client.is_address(name):
            return False
        if hub.is_hub_name(name):
            return ask_hub and _holds_planner(hub.download(name, None, pretrained.FILES_TO_RECOGNISE))
        found = checkpoints.at(location(name))
        return found[-1].manifest.policy.type == PLANNER if found else _holds_planner(location(name))
    return False


def _holds_planner(folder: Path) -> bool:
    if (folder / Exported.FILE).is_file():
        return read_stored(folder / Exported.FILE, Exported).settings.get("type") == PLANNER
    if not (folder / _CONFIG).is_file():
        return False
    config = read_json(folder / _CONFIG)
    writes_text = "ForConditionalGeneration" in str(config.get("architectures"))
    return "vision_config" in config and writes_text and not pretrained.recognise(folder)


def resolve_planner(name: str) -> StoredPlanner:
    """Return the planner that `name` stands for. A run gives its last checkpoint."""
    found = checkpoints.at(location(name))
    if found:
        last = found[-1]
        if last.manifest.policy.type != PLANNER:
            raise InputError(
                f"{name} is a {last.manifest.policy.type} policy, and not a planner. Give the --out folder "
                "of `embodia train planner`, a vision-language model, or the address of a chat server."
            )
        return StoredPlanner(last.record, last.spec, last)
    spec = cast(PlannerSettings, parse_settings({"type": PLANNER})).describe(name)
    side_file = spec.base.folder() / Exported.FILE
    exported = read_stored(side_file, Exported) if side_file.is_file() else None
    identity = digest([PLANNER, spec.base.fingerprint])
    record = PolicyRecord(kind="model", location=spec.base.location, identity=identity, base=spec.base)
    if exported and exported.settings.get("type") == PLANNER:
        spec = spec.model_copy(update={"settings": exported.settings, "robots": exported.robots})
        record = record.model_copy(update={"step": exported.step, "exported_from": exported.checkpoint})
    return StoredPlanner(record, spec, None)


def not_a_policy(name: str) -> InputError:
    """Return the error for a planner that was given as a POLICY."""
    return InputError(
        f"{name} is a planner, which names subtasks and gives no actions. Give a policy in its place. "
        f"`eval`, `serve` and `drive` take the planner beside that, as --planner {name}"
    )
