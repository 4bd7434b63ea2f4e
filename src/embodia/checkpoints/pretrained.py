"""This module asks the policy plug-ins about a folder that is not one of our checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from embodia.checkpoints.policy_ref import StoredPolicy, usable_embodiments
from embodia.datasets.card import Card
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform.storage import hub
from embodia.platform.storage.files import read_stored
from embodia.policies import Exported, PolicySettings, PolicySpec, policy_types
from embodia.policies.base_model import digest
from embodia.schema import stable_dump

_FILES_TO_RECOGNISE = ("config.json", "*/config.json", Exported.FILE)


@dataclass(frozen=True)
class Recognised:
    """One kind of policy has claimed the models in a folder."""

    type: str
    steps: Mapping[Path, int | None]  # each model's folder and training step, oldest first


@dataclass(frozen=True)
class ModelFolder:
    """A model folder may hold models. One that no plug-in has `recognised` is offered to each in turn."""

    path: Path
    recognised: Recognised | None
    hub_name: str | None = None  # if `path` is in the hub's cache


def recognise(folder: Path, first: str | None = None) -> Recognised | None:
    """Find the kind of policy that claims `folder`. The kind called `first` is asked before the others."""
    if not folder.is_dir():
        return None
    if (folder / Exported.FILE).is_file():
        exported = read_stored(folder / Exported.FILE, Exported)
        first = exported.settings.get("type")
    kinds = policy_types()
    for name in sorted(kinds, key=lambda name: name != first):
        steps = kinds[name].find_pretrained(folder)
        if steps:
            return Recognised(name, steps)
    return None


def from_hub(name: str) -> ModelFolder:
    """Download a model's configuration, and then only those files that its plug-in reads."""
    folder = hub.download(name, None, _FILES_TO_RECOGNISE)
    recognised = recognise(folder)
    if recognised:
        files = policy_types()[recognised.type].PRETRAINED_FILES
    else:
        files = tuple(pattern for kind in _undeclared_kinds() for pattern in kind.PRETRAINED_FILES)
    if files:
        folder = hub.download(name, folder.name, files)
    return ModelFolder(folder, recognised, name)


def policies(
    folder: ModelFolder, robot: Card | Embodiment | None, embodiment: str | None
) -> list[StoredPolicy]:
    """Return the policies in `folder`, oldest first, or none if no plug-in loads it."""
    if folder.recognised:
        kinds = [policy_types()[folder.recognised.type]]
        steps = folder.recognised.steps
    else:
        kinds = _undeclared_kinds()
        steps = {folder.path: None}
    for kind in kinds:
        specs = {path: _describe(kind, path, robot, folder.hub_name) for path in steps}
        found = [_stored(spec, _step(path, steps[path]), embodiment) for path, spec in specs.items() if spec]
        if found:
            return found
    return []


def _undeclared_kinds() -> list[type[PolicySettings]]:
    """Return the kinds that load models, and tell theirs only by trying `from_pretrained`."""

    def overrides(kind: type[PolicySettings], method: str) -> bool:
        return getattr(kind, method).__func__ is not getattr(PolicySettings, method).__func__

    kinds = policy_types().values()
    return [
        kind
        for kind in kinds
        if overrides(kind, "from_pretrained") and not overrides(kind, "find_pretrained")
    ]


def _describe(
    kind: type[PolicySettings], folder: Path, robot: Card | Embodiment | None, hub_name: str | None
) -> PolicySpec | None:
    try:
        if isinstance(robot, Card):
            spec = kind.from_pretrained_with_card(folder, robot)
        else:
            spec = kind.from_pretrained(folder, robot)
    except InputError as error:
        if hub_name is None:
            raise
        raise InputError(str(error).replace(str(folder), hub_name)) from error
    if spec is None or hub_name is None:
        return spec
    # Each node of a cluster fetches the same commit into a cache of its own.
    base = spec.base.model_copy(update={"location": hub_name, "revision": folder.name})
    return spec.model_copy(update={"base": base})


def _step(folder: Path, known: int | None) -> int | None:
    side_file = folder / Exported.FILE
    return read_stored(side_file, Exported).step if side_file.exists() else known


def _stored(spec: PolicySpec, step: int | None, embodiment: str | None) -> StoredPolicy:
    contents = stable_dump(spec)
    del contents["base"]["location"]  # a model that is moved keeps its results
    kind = spec.kind
    return StoredPolicy(
        name=spec.base.location,
        identity=digest(contents),
        step=step,
        past=kind.window.past,
        embodiments=usable_embodiments(spec, embodiment),
        spec=spec,
        precision=kind.pretrained_precision(spec),
        checkpoint=None,
    )
